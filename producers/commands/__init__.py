"""The verbs of the `labq` command. Each returns its exit code; producers/cli.py lists them."""
