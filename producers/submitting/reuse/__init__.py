"""Taking the results of earlier runs for jobs that would give the same again (see docs/howto/reuse.md). Private."""
