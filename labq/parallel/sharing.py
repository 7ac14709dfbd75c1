"""Putting tensors in torch's shared memory. Private."""

from __future__ import annotations

import shutil
from collections.abc import Sequence

import torch

from labq import _wire


def share(tensors: Sequence[torch.Tensor], what: str) -> None:
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    if size > shutil.disk_usage(_wire.SHM).free:  # older versions of torch would die of SIGBUS
        raise _wire.no_room(what, size)
    for tensor in tensors:
        tensor.share_memory_()  # type: ignore[no-untyped-call]
