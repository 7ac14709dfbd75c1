"""From what an attempt printed, wrote, logged or returned to its numbers (see docs/tables.md). Private."""
