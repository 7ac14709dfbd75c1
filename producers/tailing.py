"""Copying a job's output to the terminal as it comes, from one attempt to the next."""

from __future__ import annotations

import codecs
from contextlib import suppress
from typing import TextIO

from producers.terminal import say
from results.rundir import JobDir


class Echo:
    def __init__(self, job: JobDir, stream: TextIO) -> None:
        self._job = job
        self._stream = stream
        self._attempt = self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def catch_up(self) -> None:
        last = self._job.last_attempt()
        self._attempt = self._attempt or last
        self._copy()
        while self._attempt < last:
            self._attempt, self._offset = self._attempt + 1, 0
            say(f"--- attempt {self._attempt} ---")
            self._copy()

    def _copy(self) -> None:
        with suppress(FileNotFoundError), open(self._job.attempt(self._attempt).log, "rb") as log:
            log.seek(self._offset)
            while data := log.read(1 << 16):
                self._offset += len(data)
                self._stream.write(self._decoder.decode(data))
        self._stream.flush()
