"""From a `Submission` to a live run, whether new or resumed. Private."""
