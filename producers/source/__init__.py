"""The project as a run keeps it: the frozen copy, and where it came from (see docs/explanation/source.md). Private."""
