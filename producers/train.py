"""`python -m producers.train cfg.yaml`, the same as `labq train cfg.yaml`."""

from producers.entry import main

if __name__ == "__main__":
    main("train")
