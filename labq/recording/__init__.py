"""Recorded datasets on disk, and the job that records a chunk (see docs/howto/record.md). Private.

Jobs import this under their own interpreter, so it needs only the standard library of Python 3.8.
"""
