"""The parts of `labq.Trainer`, a training loop for one process or several ranks (see docs/trainer.md). Private."""
