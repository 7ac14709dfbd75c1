"""Weights & Biases sweep files, translated into a plan (see docs/howto/wandb.md). Private."""
