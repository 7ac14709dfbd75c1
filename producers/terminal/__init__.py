"""What commands show while a run goes: progress, a job's output, and short texts. Private."""
