"""Streams of files between a host and its hub, through a forwarded Unix socket. The host asks, and the hub answers.

A connection stays open for the next call, since a new process or SSH channel for each job would cost more than a short
job does. Each side of a call is any number of data frames, which hold files, and one frame of JSON.
"""

from __future__ import annotations

import io
import json
import logging
import select
import socket
import socketserver
import struct
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from labq.errors import LabqError

logger = logging.getLogger("labq.link")

SILENCE_S = 30.0  # after which a link counts as dead. A hub that sleeps closes nothing
_BLOCK_BYTES = 1 << 18
_MAX_FRAME_BYTES = 1 << 28
_HEAD = struct.Struct("!cI")
_DATA, _END, _REFUSAL, _ALIVE = b"D", b"E", b"R", b"A"


class LinkDown(Exception):
    """The other side is out of reach. The call may or may not have had its effect, and can be repeated."""


class Refused(Exception):
    """The hub heard the call, and could not do it. The text is for the user."""


class _Line:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(SILENCE_S)
        self.connection, self._incoming, self._lock = connection, connection.makefile("rb"), threading.Lock()

    def send(self, kind: bytes, data: bytes = b"") -> None:
        try:
            with self._lock:
                self.connection.sendall(_HEAD.pack(kind, len(data)) + data)
        except OSError as error:
            raise LinkDown(str(error)) from None

    def receive(self) -> tuple[bytes, bytes]:
        kind = _ALIVE
        try:
            while kind == _ALIVE:
                kind, size = _HEAD.unpack(self._incoming.read(_HEAD.size))
                if size > _MAX_FRAME_BYTES or len(data := self._incoming.read(size)) < size:
                    raise LinkDown("the stream was cut")
        except (OSError, struct.error) as error:
            raise LinkDown(str(error)) from None
        return kind, data

    def close(self) -> None:
        self._incoming.close()
        self.connection.close()


class _Writer(io.RawIOBase):
    def __init__(self, line: _Line) -> None:
        self._line = line

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._line.send(_DATA, block := bytes(data[:_BLOCK_BYTES]))
        return len(block)


class _Reader(io.RawIOBase):
    """Its end is the sender's last frame. A stream that is cut raises LinkDown, and never passes for a whole one."""

    def __init__(self, line: _Line) -> None:
        self._line, self._rest = line, memoryview(b"")
        self._last: tuple[bytes, bytes] | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._rest and not self._last:
            kind, data = self._line.receive()
            self._rest, self._last = (memoryview(data), None) if kind == _DATA else (self._rest, (kind, data))
        if self._last and self._last[0] == _REFUSAL:
            raise Refused(self._last[1].decode(errors="replace"))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def finish(self) -> Any:
        """Pass over what is unread, and return the JSON that ends it."""
        while self.read(_BLOCK_BYTES):
            pass
        assert self._last
        return json.loads(self._last[1])


@dataclass(frozen=True)
class Call:
    """What a handler on the hub is given. What it returns goes back as JSON."""

    host: str  # the name of the one that asks. Whoever is root there can ask anything
    args: dict[str, Any]
    body: IO[bytes]
    reply: IO[bytes]  # read all of `body` before writing here


Handler = Callable[[Call], Any]


class Server(socketserver.ThreadingUnixStreamServer):
    """For one host. The socket must lie in a private folder."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, path: Path, host: str, handlers: Mapping[str, Handler]) -> None:
        self._host, self._handlers = host, handlers
        path.unlink(missing_ok=True)
        super().__init__(str(path), socketserver.BaseRequestHandler)

    def finish_request(self, request: Any, _: Any) -> None:
        line = _Line(request)
        with suppress(LinkDown):
            while True:
                self._answer(line, *_Reader(line).finish())
        line.close()

    def _answer(self, line: _Line, verb: str, args: dict[str, Any]) -> None:
        body, reply, done = _Reader(line), io.BufferedWriter(_Writer(line), _BLOCK_BYTES), threading.Event()

        def keep_alive() -> None:
            with suppress(LinkDown):
                while not done.wait(SILENCE_S / 3):
                    line.send(_ALIVE)

        threading.Thread(target=keep_alive, daemon=True).start()
        try:
            stream = io.BufferedReader(_Unclosed(body), _BLOCK_BYTES)
            last = _END, json.dumps(self._handlers[verb](Call(self._host, args, stream, reply)))
        except LinkDown:
            raise
        except Exception as error:
            if not isinstance(error, (LabqError, Refused, OSError)):
                logger.exception("%s failed for %s", verb, self._host)
            last = _REFUSAL, str(error)
        finally:
            done.set()
        body.finish()
        reply.flush()
        line.send(last[0], last[1].encode(errors="replace"))


class _Unclosed(io.RawIOBase):
    """A buffer closes what it wraps when it is collected, and the reader is still needed then."""

    def __init__(self, reader: _Reader) -> None:
        self.readinto = reader.readinto  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True


class Hub:
    """The asking side, for any number of threads."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._idle: list[_Line] = []

    def call(
        self,
        verb: str,
        args: Mapping[str, Any],
        *,
        send: Callable[[IO[bytes]], object] | None = None,
        receive: Callable[[IO[bytes]], object] | None = None,
    ) -> Any:
        """`send` writes the body, and `receive` reads the reply. Raises LinkDown or Refused."""
        line = self._take()
        try:
            line.send(_END, json.dumps([verb, args]).encode())
            if send:
                send(body := io.BufferedWriter(_Writer(line), _BLOCK_BYTES))
                body.flush()
            line.send(_END, b"null")
            reader = _Reader(line)
            if receive:
                receive(io.BufferedReader(_Unclosed(reader), _BLOCK_BYTES))
            answer = reader.finish()
        except BaseException:
            line.close()
            raise
        self._idle.append(line)
        return answer

    def _take(self) -> _Line:
        with suppress(IndexError):
            while _has_ended(line := self._idle.pop()):
                line.close()
            return line
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(self._path)
        except OSError as error:
            connection.close()
            raise LinkDown(str(error)) from None
        return _Line(connection)


def _has_ended(line: _Line) -> bool:
    """An idle line has nothing to read but its end."""
    poll = select.poll()
    poll.register(line.connection, select.POLLIN)
    return bool(poll.poll(0))
