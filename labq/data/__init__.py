"""Datasets and loading for a job's own code (see docs/reference/helpers.md and docs/howto/record.md)."""

from labq import _lazy_getattr

TYPE_CHECKING = False
if TYPE_CHECKING:
    from labq._children import worker_info
    from labq.data.batching import rebatch
    from labq.data.cache import RotatingCache
    from labq.data.prefetch import Prefetcher
    from labq.data.recorded import RecordedDataset
    from labq.data.streams import background, load_samples
    from labq.recording.frames import decode_frame

__all__ = [
    "Prefetcher",
    "RecordedDataset",
    "RotatingCache",
    "background",
    "decode_frame",
    "load_samples",
    "rebatch",
    "worker_info",
]
__getattr__ = _lazy_getattr(
    __name__,
    Prefetcher="labq.data.prefetch",
    RecordedDataset="labq.data.recorded",
    RotatingCache="labq.data.cache",
    background="labq.data.streams",
    decode_frame="labq.recording.frames",
    load_samples="labq.data.streams",
    rebatch="labq.data.batching",
    worker_info="labq._children",
)
