"""Run directories and what is made from them: the consumer, tables and mail. Private, but for `python -m results`."""
