"""What a worker needs on a host that shares no disk with its hub. The hub's side is in broker/remote/."""
