"""The verbs with which a host gets a run's files, and sends its jobs' files home. Only open runs are served."""

from __future__ import annotations

import errno
import json
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from broker.ledger import Ledger
from broker.records import RunEntry
from broker.remote.files import landing, news, trees
from broker.remote.files.landing import Landing
from broker.remote.files.survey import Survey
from broker.remote.files.trees import FILE, FOLDER, LINK, Entry, Staging, Tree
from broker.remote.wire import Call, Handler, Refused
from labq.errors import BadInput, NoBroker
from labq.model import codec
from labq.model.attempt import Secrets
from labq.model.code import load_reads
from labq.model.left import require_fetched
from labq.model.paths import JobDir, RunPaths
from labq.recording.layout import DatasetDir

_JOBS_LOOKED_AT = 20_000  # for the paths among their values
_SURVEY_S = 60.0  # for which one serves other hosts too
_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE)


@dataclass
class _CachedSurvey:
    lock: threading.Lock = field(default_factory=threading.Lock)
    survey: Survey | None = None
    made_at: float = float("inf")


_surveys: dict[str, _CachedSurvey] = {}


class Files:
    """What may pass, such as a full disk, is refused, and the host asks again. Anything else is a `fault`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def handlers(self) -> dict[str, Handler]:
        verbs = (self.survey, self.get, self.begin, self.room, self.put)
        return {f"files.{verb.__name__}": verb for verb in verbs}

    def _entry(self, run: str) -> RunEntry | None:
        entry = self._ledger.entry(run) if run in self._ledger.open_runs() else None
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError):
            if entry and json.loads(RunPaths(entry.dir).info.read_bytes())["id"] == run:
                return entry
        return None

    def _survey(self, call: Call) -> tuple[RunEntry, Survey]:
        if not (entry := self._entry(call.args["run"])):
            raise Refused("the run is closed, or its directory is gone")
        cached = _surveys.setdefault(json.dumps([entry.id, entry.generation, call.args["maps"]]), _CachedSurvey())
        with cached.lock:
            if not cached.survey or time.monotonic() - cached.made_at > _SURVEY_S:
                jobs = self._ledger.some_jobs(entry.id, _JOBS_LOOKED_AT)
                cached.survey, cached.made_at = Survey(entry, jobs, call.args["maps"]), time.monotonic()
            return entry, cached.survey

    def survey(self, call: Call) -> dict[str, Any]:
        entry, survey = self._survey(call)
        for item in survey.data.items():  # there may be millions
            call.reply.write(json.dumps(item).encode() + b"\n")
        named = Secrets(entry.secrets.env, job_env=entry.secrets.job_env)
        parts = {name: getattr(survey, name) for name in ("source", "digests", "roots", "expected", "unsent")}
        return {"entry": codec.to_plain(replace(entry, secrets=named)), **parts}

    def get(self, call: Call) -> None:
        """The body has a line for each place that is wanted, of the source or of the data."""
        places, survey = [json.loads(line) for line in call.body], self._survey(call)[1]

        def items() -> Iterator[tuple[str, Entry, str | Path]]:
            for place in places:
                listed = (survey.data if call.args["is_data"] else survey.source).get(place)
                if not listed or listed.kind != FILE:
                    continue
                path = f"/{place}" if call.args["is_data"] else survey.originals[place]
                if (now := trees.entry_of(path, follow=True)) and now.kind == FILE:
                    yield place, now._replace(mode=listed.mode), path

        trees.send_all(call.reply, items(), call.args["held"])

    def begin(self, call: Call) -> dict[str, Any]:
        """Begin an attempt in the run directory, and send what the host lacks of the folders that it names."""
        args, number = call.args, int(call.args["number"])
        entry = self._entry(args["run"])
        if not entry or not (job := self._ledger.job(entry.id, args["job"])):
            return {"fault": "its run is closed, or the run directory is gone"}
        run, items = RunPaths(entry.dir), list[tuple[str, Entry, str | Path]]()
        own, upstream = run.job(job.name), [run.job(name) for name in job.upstream.values() if name in args["have"]]
        try:
            if not (token := landing.begin(own, number, args["token"], is_member=args["is_member"])):
                return {"is_stale": True}
            for folder in upstream:
                require_fetched(folder)
        except (OSError, BadInput) as error:
            return _fault(error)
        # If the attempt before was lost on that very host, the files there are the newer ones.
        is_kept = args["before"] and args["before"] == landing.token_of(own, number - 1)
        is_kept = is_kept and not own.attempt(number - 1).result.exists()
        listed = {folder.path.name: _listed(folder, number if folder == own else None) for folder in (own, *upstream)}
        for name, tree in listed.items():
            have = trees.tree_from(args["have"][name])
            wanted = [] if is_kept and name == job.name else [it for it in tree.items() if _is_due(*it, have)]
            items += [(f"{name}/{place}", each, run.jobs / name / place) for place, each in wanted]
        trees.send_all(call.reply, items, args["held"])
        outcomes = {folder.path.name: folder.stored_outcome() for folder in upstream}
        digests = {digest for it in outcomes.values() for digest in (it.reads, *(it.went_on_from or {}).values())}
        reads = [found for digest in digests if (found := load_reads(run, digest))]
        plain = codec.to_plain({"outcomes": outcomes, "reads": reads})
        return {"token": token, "is_kept": bool(is_kept), "trees": listed, **plain}

    def room(self, call: Call) -> dict[str, Any]:
        """After a transfer has failed: what need not be sent again, and whether the rest would fit."""
        if not (entry := self._entry(call.args["run"])):
            return {"held": {}, "free": None}
        return {"held": Landing(entry, call.host, call.args).staging.held(), "free": shutil.disk_usage(entry.dir).free}

    def put(self, call: Call) -> list[dict[str, Any]]:
        """Take a parcel for each of some attempts, and the host's news."""
        for key, cached in list(_surveys.items()):
            if time.monotonic() - cached.made_at > _SURVEY_S:
                _surveys.pop(key, None)
        for run, (text, share, is_trouble) in call.args.get("news", {}).items():
            printable = "".join(filter(str.isprintable, text[:500]))
            with suppress(NoBroker):
                news.post(self._ledger, run, call.host, news.News(printable, share and float(share), bool(is_trouble)))
        entries = {run: self._entry(run) for run in {parcel["run"] for parcel in call.args["parcels"]}}
        for entry in filter(None, entries.values()):
            if entry.plan.dataset:
                DatasetDir(entry.plan.dataset.ds_dir).beat()
        return [self._take(call, entries[parcel["run"]], parcel) for parcel in call.args["parcels"]]

    def _take(self, call: Call, entry: RunEntry | None, parcel: dict[str, Any]) -> dict[str, Any]:
        if not entry:
            list(trees.receive(call.body, Staging(Path()), admits=lambda place, entry: False))
            return {"is_stale": True}
        arrival = Landing(entry, call.host, parcel)
        tree = arrival.receive(call.body)
        try:
            return arrival.land(tree)
        except (OSError, ValueError, BadInput) as error:
            return _fault(error)


def _fault(error: Exception) -> dict[str, Any]:
    if isinstance(error, OSError) and error.errno in _PASSING:
        raise error
    return {"fault": str(error)}


def _is_due(place: str, entry: Entry, have: Tree) -> bool:
    return entry.kind == FOLDER or have.get(place) != entry


def _listed(job: JobDir, number: int | None) -> Tree:
    """What attempt `number` begins with, or without that, what the jobs after it get."""
    tree = trees.scan(job.path, partial(landing.is_earlier, number=number) if number else landing.is_input)
    for place, entry in tree.items():
        if entry.kind == LINK and trees.is_within(entry.target, str(job.path.parents[1])):
            tree[place] = entry._replace(target=os.path.relpath(entry.target, (job.path / place).parent))
    return tree
