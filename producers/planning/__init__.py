"""From a config to a `Submission`, with nothing created and none of the user's code imported. Private.

`kinds` is the way in. It hands a config to `grid`, `record`, `dept` or `wandb`, and each of those resolves the keys
that all configs share with `project`.
"""
