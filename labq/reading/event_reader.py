"""The program that reads TensorBoard's event files for events.py. It is run from its text, and imports nothing of labq.

It names the modules that TensorBoard uses where there is no TensorFlow, so an installed one is never imported.
"""

from __future__ import annotations

import marshal
import os
import select
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

_IDLE_S = 20.0  # after which it leaves, and frees its memory
_HEAD_BYTES, _TAIL_BYTES = 12, 4  # of a record: its length with a checksum, and the checksum of its data
_RESTART_BYTES = 24  # the most that the record of a restart takes


class Batch(NamedTuple):
    scalars: list[tuple[str | None, float, float, float]]  # tag, step, time and value. A restart has no tag
    offset: int  # of the next record
    is_damaged: bool  # there. A record that is only unfinished is not


def read(path: bytes, start: int, end: int, budget_bytes: int, tag: str | None) -> Batch:
    """The scalars of one tag, or of all, in the records that begin within the budget."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

    checksum = lru_cache(maxsize=1024)(pywrap_tensorflow.masked_crc32c)
    scalars: list[tuple[str | None, float, float, float]] = []
    offset, needle = start, (tag or "").encode()
    file: BinaryIO
    with open(path, "rb") as file:
        reader = pywrap_tensorflow.PyRecordReader_New(os.devnull)
        reader.file_handle = file  # its own cannot begin in the middle
        file.seek(start)
        while offset < start + budget_bytes and len(head := file.read(_HEAD_BYTES)) == _HEAD_BYTES:
            size = int.from_bytes(head[:8], "little")
            if checksum(head[:8]) != int.from_bytes(head[8:], "little"):
                return Batch(scalars, offset, True)
            if (after := offset + _HEAD_BYTES + size + _TAIL_BYTES) > end:
                break
            # The reader checks each byte in Python, so it is spared the images and the other tags.
            if needle in file.read(size + _TAIL_BYTES) or size <= _RESTART_BYTES:
                file.seek(offset)
                try:
                    reader.GetNext()
                except errors.DataLossError:
                    return Batch(scalars, offset, True)
                scalars += _scalars(Event.FromString(reader.record()), tag)
            offset = after
    return Batch(scalars, offset, False)


def _scalars(event: Any, tag: str | None) -> Iterator[tuple[str | None, float, float, float]]:
    if event.HasField("session_log") and event.session_log.status == event.session_log.START:
        yield None, event.step, event.wall_time, 0.0
    for value in event.summary.value:
        if tag not in (None, value.tag):
            continue
        if value.HasField("simple_value"):
            yield value.tag, event.step, event.wall_time, value.simple_value
        elif value.HasField("tensor"):
            from tensorboard.util.tensor_util import make_ndarray

            if (tensor := make_ndarray(value.tensor)).size == 1 and tensor.dtype.kind in "fiub":
                yield value.tag, event.step, event.wall_time, float(tensor.item())


def serve() -> None:
    sys.path[:] = sys.argv[1:]
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    while select.select([sys.stdin], [], [], _IDLE_S)[0]:
        try:
            request = marshal.loads(marshal.load(sys.stdin.buffer))
        except EOFError:
            return
        try:
            reply: Any = tuple(read(*request))
        except Exception as error:
            reply = f"{type(error).__name__}: {error}"
        marshal.dump(marshal.dumps(reply), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
