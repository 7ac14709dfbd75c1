"""Weights & Biases sweep files, translated into a plan (see docs/wandb.md). Private."""

from producers.planning.wandb.translation import is_wandb, plan_wandb

__all__ = ["is_wandb", "plan_wandb"]
