"""The submitting side."""
