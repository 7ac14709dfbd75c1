"""`python -m producers.grid cfg.yaml`, the same as `labq grid cfg.yaml`."""

from producers.entry import main

if __name__ == "__main__":
    main("grid")
