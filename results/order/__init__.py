"""The order in which a run's jobs start. rule.py is the rule, and the rest feeds it and tells the ledger."""
