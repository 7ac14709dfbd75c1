"""Writing a first config for `labq init`, and guessing metrics from what a script prints. Private.

`from_script` and `from_command` each fill a `Draft`. `syntax` finds a script's print calls, and `labels` turns a
printed line into metrics.
"""
