"""The record of a job's outputs that `leave` keeps on the host where it ran."""

from __future__ import annotations

import json
from dataclasses import dataclass

from labq.errors import BadInput
from labq.files import refuse_newer, write_text
from labq.model import codec
from labq.model.paths import JobDir

FORMAT = 1


@dataclass(frozen=True)
class Left:
    host: str
    folder: str  # there. It holds nothing else
    files: dict[str, tuple[int, int, int]]  # size, time in nanoseconds and mode, by place in the job's folder

    @property
    def size(self) -> int:
        return sum(size for size, _, _ in self.files.values())


def read_left(job: JobDir) -> Left | None:
    try:
        stored = json.loads(job.left.read_bytes())
        refuse_newer(job.left, stored["format"], FORMAT)
        return codec.from_plain(Left, stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, LookupError, TypeError):
        raise BadInput(f"{job.left} is damaged. Remove it, and copy the files from the host yourself.") from None


def write_left(job: JobDir, left: Left) -> None:
    write_text(job.left, json.dumps({"format": FORMAT, **codec.to_plain(left)}))


def require_fetched(job: JobDir) -> None:
    """For a job that another follows."""
    if left := read_left(job):
        run = job.path.parents[1].name
        raise BadInput(f"outputs of the job before it are still on {left.host}. Run `labq fetch {run}`, and resume")
