"""Searches: drawing points, pruning them, and telling what was found (see docs/howto/search.md).

Optuna decides, but keeps nothing: all that it is told follows from the run directory. It is imported on first use.
"""
