"""The page that `labq ui` serves, and that a run's report.html holds with that run's data (see docs/howto/ui.md).

The modules here give plain text, numbers and coordinates. The scripts in assets/ only lay them out.
"""
