"""Workers as Slurm jobs (see docs/howto/slurm.md). Private.

`batch` describes them and writes their script, `holder` keeps them going, and `attached` does that for one run.
"""
