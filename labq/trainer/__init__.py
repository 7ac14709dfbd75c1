"""The parts of `labq.Trainer`, a training loop for one process or several ranks. Private.

See docs/howto/trainer.md.
"""
