"""Warm start: forking jobs from a parent that has imported their libraries. docs/explanation/warm.md describes it.

`starts` decides how each job starts, from its `command` and the `profiles` of earlier jobs, and keeps the `parents`.
What runs inside a parent is in workers/runner/.
"""
