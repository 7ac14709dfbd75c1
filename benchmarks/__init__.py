"""Measurements of speed and memory: python -m benchmarks [NAME ...]. docs/performance.md has the methods."""
