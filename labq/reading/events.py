"""Reading TensorBoard's event files, in a child process: its reader is slow, and imports NumPy and protobuf."""

from __future__ import annotations

import errno
import glob
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from labq.reading import event_reader
from labq.reading.children import ChildDied, Children
from labq.reading.event_reader import Batch
from labq.reading.parts import Part

BATCH_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 16  # of each end of a file, in which tags to suggest are sought

_PROGRAM = Path(event_reader.__file__).read_text(encoding="utf-8")
_argv = [sys.executable, "-I", "-c", _PROGRAM, *filter(None, sys.path)]
_children = Children(_argv)


def look_also_in(folder: str) -> None:
    """For a worker that was installed without TensorBoard. Call it before the first reading."""
    if folder not in _argv:
        _argv.append(folder)


def read_events(part: Part, tag: str | None, budget_bytes: int = BATCH_BYTES) -> Batch:
    """One batch from the beginning of a part. Raises OSError."""
    end = part.path.stat().st_size if part.end is None else part.end
    try:
        reply = _children.ask(os.fsencode(part.path.absolute()), part.start, end, budget_bytes, tag)
    except ChildDied:
        raise OSError(errno.EPIPE, "the process that reads event files was killed") from None
    if isinstance(reply, str):
        raise OSError(errno.EIO, reply)
    return Batch(*reply)


def tags_in(parts: Iterable[Part]) -> list[str]:
    """Those of the scalars near the beginning and the end of each."""
    tags: list[str | None] = []
    for part in parts:
        head = read_events(part, None, _SAMPLE_BYTES)
        # Records can be found only from the front. A tag that none has gets past them quickly.
        gap = max(0, (part.end or 0) - _SAMPLE_BYTES - head.offset)
        middle = read_events(Part(part.path, head.offset, part.end), "\0no such tag", gap)
        tail = read_events(Part(part.path, middle.offset, part.end), None, _SAMPLE_BYTES)
        tags += (tag for tag, *_ in head.scalars + tail.scalars)
    return [tag for tag in dict.fromkeys(tags) if tag]


def places_named(pattern: str, folders: Sequence[Path]) -> set[Path]:
    """The files and folders that a metric's `file` narrows the event files to."""
    return {
        folder / name for folder in folders for name in (pattern, *glob.glob(pattern, root_dir=folder, recursive=True))
    }
