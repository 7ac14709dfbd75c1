"""From a config to a `Submission`, with nothing created. DePT's and W&B's files are translated here. Private."""
