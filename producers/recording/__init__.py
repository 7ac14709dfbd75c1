"""Submitting a recording: its config, its plan, and taking over its `ds_dir` (see docs/record.md)."""
