"""What commands show: a dry run, progress, a job's output, and short texts. Private."""
