"""Running a program in the user's terminal, on borrowed cards: the other half of `labq shell` and `labq debug`.

Those commands become `python -m workers.terminal`. It borrows `cards`, and runs a command or a `job` in the
`foreground`. No broker or worker takes part.
"""
