"""All of a user's runs, in every project: where they lie, a small digest of each, and the rows that list them.

redis-py and the tables are slow to import, so only `digesting` uses them, and it is imported when a run needs it.
"""
