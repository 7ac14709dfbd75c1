"""Reading what `labq record`, or CosyPose, recorded (see docs/howto/record.md)."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from typing import Any

import numpy
from torch.utils.data import Dataset

from labq.errors import BadInput
from labq.recording.chunks import read_receipt, scan_shard
from labq.recording.frames import decode_frame
from labq.recording.layout import DatasetDir


class RecordedDataset(Dataset[Any]):
    """The frames of a complete dataset, in either format, with `camera["rgb"]` and `camera["mask"]` as NumPy arrays.

    `split` is "train", "val" or "all". Frames are pickles: read only datasets that you trust.
    """

    def __init__(
        self, ds_dir: str | os.PathLike[str], split: str = "all", *, transform: Callable[[Any], Any] | None = None
    ) -> None:
        self._dir = dataset = DatasetDir(os.path.expanduser(ds_dir))
        self.split, self.transform = split, transform
        if self.split not in dataset.splits:
            raise BadInput(f"split is {split!r}. Choose from {', '.join(dataset.splits)}.")
        if not (dataset.find_config() or dataset.splits["all"].exists()):
            raise BadInput(f"{dataset.path} holds no recorded dataset. Give the `ds_dir` of a record config.")
        if not dataset.splits["all"].exists() or (keys := dataset.read_keys(self.split)) is None:
            raise BadInput(f"{dataset.path} is not complete. Finish it with `labq record --resume {dataset.path}`.")
        # One array, since reference counts would make each forked DataLoader worker copy a million strings.
        self._keys = numpy.array(keys, dtype="S")
        self._is_tar = bool(keys) and dataset.shard(int(keys[0].partition("-")[0])).exists()
        self._spans: dict[int, Any] = {}  # by seed. No file stays open, so workers share no position in one

    def __len__(self) -> int:
        return len(self._keys)

    def key(self, index: int) -> str:
        """`<seed>-<n>`"""
        return str(self._keys[index].decode())

    def __getitem__(self, index: int) -> Any:
        key = self.key(index)
        try:
            frame = decode_frame(self._from_shard(key) if self._is_tar else self._dir.frame(key).read_bytes())
        except (OSError, EOFError, IndexError, pickle.UnpicklingError) as error:
            path = self._dir.path
            raise BadInput(f"Frame {key} of {path} cannot be read ({error}). Run `labq verify {path}`.") from error
        return self.transform(frame) if self.transform else frame

    def _from_shard(self, key: str) -> bytes:
        seed, number = map(int, key.split("-"))
        path = self._dir.shard(seed)
        if seed not in self._spans:
            receipt = read_receipt(self._dir, seed)
            self._spans[seed] = numpy.array(receipt.spans if receipt else list(scan_shard(path).values()))
        offset, size = self._spans[seed][number]
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(size)
