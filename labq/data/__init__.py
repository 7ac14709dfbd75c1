"""Datasets for a job's own code. Each name is imported when it is first used, since most of them need torch."""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from labq._crew import worker_info as worker_info
    from labq.data.batching import rebatch as rebatch
    from labq.data.cache import RotatingCache as RotatingCache
    from labq.data.prefetch import Prefetcher as Prefetcher
    from labq.data.recorded import RecordedDataset as RecordedDataset
    from labq.data.streams import background as background
    from labq.data.streams import load_samples as load_samples
    from labq.recording.frames import decode_frame as decode_frame

_EXPORTS = {
    "background": "labq.data.streams",
    "load_samples": "labq.data.streams",
    "worker_info": "labq._crew",
    "rebatch": "labq.data.batching",
    "Prefetcher": "labq.data.prefetch",
    "RotatingCache": "labq.data.cache",
    "RecordedDataset": "labq.data.recorded",
    "decode_frame": "labq.recording.frames",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> object:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)
