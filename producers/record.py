"""`python -m producers.record cfg.yaml`, the same as `labq record cfg.yaml`."""

from producers.entry import main

if __name__ == "__main__":
    main("record")
