"""The consumer's side of a recording: a dataset's lists and its split (see docs/howto/record.md). Private."""
