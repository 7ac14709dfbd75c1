"""The verbs of the `labq` command, which producers/cli.py lists. Each returns its exit code. Private as code."""
