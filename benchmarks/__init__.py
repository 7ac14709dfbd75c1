"""Measurements of speed and memory: python -m benchmarks [NAME ...].

docs/explanation/performance.md has the methods.
"""
