"""A recording's `ds_dir`: the config that it keeps, and taking it over for a run. Private.

See docs/howto/record.md.
"""
