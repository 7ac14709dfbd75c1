"""A run's files on their way to a host and back: the hub's side. The host's is in workers/remote/."""
