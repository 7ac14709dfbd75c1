"""From outcomes to tables: the run's CSVs, and the table for a paper (see docs/howto/tables.md). Private."""
