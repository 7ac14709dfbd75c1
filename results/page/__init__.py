"""A run's report.html: one file that loads nothing, with a bound on every part of it (see docs/report.md).

The modules here give plain text and coordinates. Only the templates make markup, and they escape all that they get.
"""
