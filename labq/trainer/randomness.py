"""The global random generators of Python, NumPy and torch, as one."""

from __future__ import annotations

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

try:
    import numpy
except ImportError:  # torch works without it
    numpy = None  # type: ignore[assignment]


def derive(*parts: object) -> int:
    """A seed that depends on all of `parts`, and is the same in every process."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:7], "big")


def seed_all(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    if numpy is not None:
        numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


def get_state(device: torch.device) -> dict[str, Any]:
    """In a form that `weights_only` loads."""
    state: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy is not None:
        legacy: Any = numpy.random.get_state()
        state["numpy"] = (legacy[0], legacy[1].tolist(), *legacy[2:])
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def set_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if numpy is not None and "numpy" in state:
        numpy.random.set_state(state["numpy"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from `seed` within the block, and afterwards go on as if nothing had been drawn."""
    before = get_state(device)
    seed_all(seed, device)
    try:
        yield
    finally:
        set_state(before, device)


def make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # without it, torch refuses cuBLAS in this mode
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True)
