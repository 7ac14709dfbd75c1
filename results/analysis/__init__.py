"""The one way from jobs to numbers, which every table, figure and command shares. It reads and writes no file.

    merging -> filtering -> aggregate -> selection -> pivot -> differences

`pivot.pivot` takes runs and a `query.Query` the whole way. A run's own tables need only `aggregate.summarize`.
"""
