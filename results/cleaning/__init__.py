"""Freeing disk by removing jobs' outputs: `choosing` says whose may go, and `removing` removes them."""
