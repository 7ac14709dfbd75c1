"""What `labq debug` and `labq shell` hand to workers/terminal/, which runs it in the user's terminal."""

from __future__ import annotations

from dataclasses import dataclass

from labq.model.attempt import AttemptSpec


@dataclass(frozen=True)
class Session:
    what: str  # its name in `labq workers`
    command: list[str]  # with `spec`, it has placeholders, and is empty for the job's own
    cwd: str
    gpus: int | None  # None: what the job asks for, or one; and none on a host that has none
    time_s: float | None
    spec: AttemptSpec | None = None  # of the job to debug. Its origin has a scratch folder
    keeps_scratch: bool = False
