"""A worker's dealings with its hub: the mirrors that it keeps, and the threads that send running jobs' files home."""

from __future__ import annotations

import atexit
import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from typing import IO, Any

from broker.remote import layout
from broker.remote.layout import Posting
from broker.remote.wire import Hub, LinkDown, Refused
from labq.model.attempt import Origin
from workers.remote.cache import Cache
from workers.remote.mirror import Mirror
from workers.remote.parcels import Outbox, Parcel

logger = logging.getLogger("labq.worker")

_BEAT_S, _PRUNING_BEAT_S = 0.5, 0.2
_TIDY_S = 2.0


class Site:
    def __init__(self, posting: Posting) -> None:
        self.posting, self.hub, self._cache = posting, Hub(posting.socket), Cache(posting.paths)
        self.outboxes: list[Outbox] = []
        self.on_ready: Callable[[str], object] = lambda run: None  # is told each run whose mirror has become ready
        self._mirrors: dict[str, Mirror] = {}  # by run and generation
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._live: Collection[str] | None = None
        self._repeat(self._send_live, self._beat_s)
        self._repeat(self._send_checkpoints, lambda: _TIDY_S)
        self._repeat(self._tidy, lambda: _TIDY_S)

    def mirror(self, origin: Origin, user: object) -> Mirror:
        """It stays for as long as `user` lives, or is among its `users`."""
        with self._lock:
            if (key := f"{origin.run_id}/{origin.generation}") not in self._mirrors:
                others = self._mirrors.values()
                self._mirrors[key] = Mirror(origin, self.posting, self.hub, self._cache, others, self.on_ready)
            self._mirrors[key].users[user] = []
            return self._mirrors[key]

    def keep_only(self, live: Collection[str]) -> None:
        """For the heartbeat, which must not wait for a disk."""
        self._live = live

    def close(self) -> None:
        """As the worker leaves. What a stopped job has not sent home stays for the next worker, but no secret does."""
        self._closed.set()
        self._drop_closed()
        for mirror in list(self._mirrors.values()):
            mirror.remove_secrets()
        self._cache.empty_trash()

    def put(self, parcels: Sequence[Parcel], **more: Any) -> list[dict[str, Any]]:
        def write(stream: IO[bytes]) -> None:
            for parcel in parcels:
                parcel.write(stream)

        return list(self.hub.call("files.put", {"parcels": [it.head for it in parcels], **more}, send=write))

    def _repeat(self, step: Callable[[], None], pause_s: Callable[[], float]) -> None:
        def loop() -> None:
            while not self._closed.wait(pause_s()):
                began = time.thread_time()
                try:
                    with suppress(LinkDown, Refused, OSError):  # the last parcel makes up for it
                        step()
                except Exception:
                    logger.exception("%s failed", step.__name__)
                self._closed.wait(10 * (time.thread_time() - began))  # so it takes a tenth of a core at most

        threading.Thread(target=loop, name=step.__name__, daemon=True).start()

    def _beat_s(self) -> float:
        return _PRUNING_BEAT_S if any(each.spec.may_be_pruned for each in list(self.outboxes)) else _BEAT_S

    def _send_live(self) -> None:
        news = {key.partition("/")[0]: it for key, each in list(self._mirrors.items()) for it in each.news_to_post()}
        with ExitStack() as turns:
            due = []
            for outbox in list(self.outboxes):
                turns.enter_context(turn := ExitStack())
                turn.enter_context(outbox.live_turn)
                if outbox.is_running and (parcel := outbox.live()):
                    due.append((outbox, parcel))
                else:
                    turn.close()
            answers = self.put([parcel for _, parcel in due], news=news) if due or news else []
            for (outbox, parcel), answer in zip(due, answers, strict=True):
                outbox.arrived(parcel, answer.get("lacking", ()))

    def _send_checkpoints(self) -> None:
        for outbox in list(self.outboxes):
            with outbox.checkpoint_turn:
                began = time.monotonic()
                if outbox.is_running and began >= outbox.checkpoint_at and (parcel := outbox.checkpoint()):
                    if "lacking" in self.put([parcel])[0] and len(parcel.items) == parcel.head["count"]:
                        outbox.arrived(parcel, ())
                    outbox.checkpoint_at = max(outbox.checkpoint_at, began + 10 * (time.monotonic() - began))

    def _drop_closed(self) -> None:
        if (live := self._live) is None:
            return
        with self._lock:
            for key, mirror in list(self._mirrors.items()):
                if key not in live and mirror.abandon():
                    del self._mirrors[key]
                    self._cache.release(str(mirror.folder))
            wanted = {key.replace("/", "-") for key in (*live, *self._mirrors)}
            for folder in self.posting.paths.runs.glob("*"):  # also what an earlier worker left
                if folder.name not in wanted:
                    self._cache.discard(folder)

    def _tidy(self) -> None:
        # First, so that a full disk is noted before room is made on it.
        is_low = self.posting.paths.cache.exists() and (self._cache.is_full() or self._cache.room() < 0)
        self._drop_closed()
        for mirror in list(self._mirrors.values()):
            for name in list(mirror.delivered | mirror.whole):
                if (is_low or name not in mirror.whole) and (lock := mirror.locks[name]).acquire(blocking=False):
                    try:
                        if not any(name in jobs for jobs in list(mirror.users.values())):
                            mirror.delivered.discard(name)
                            mirror.whole.discard(name)
                            self._cache.discard(mirror.run.job(name).path)
                    finally:
                        lock.release()
        self._cache.empty_trash()
        if is_low:
            self._cache.trim()


@cache
def site() -> Site | None:
    """None for a worker that shares its submitters' disk."""
    if not (posted := layout.posting()):
        return None
    atexit.register((made := Site(posted)).close)
    return made
