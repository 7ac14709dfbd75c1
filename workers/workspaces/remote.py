"""A host that shares no disk: a mirror stands in for the run directory, which is filled from it and emptied into it.

The run's own kind of workspace works on the mirror. The hub's run directory still decides which attempt is current.
"""

from __future__ import annotations

import os
import secrets
import threading
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, TypeVar

from broker.remote.files import landing, trees
from broker.remote.files.news import News
from broker.remote.files.trees import FILE, LINK, Staging, Tree
from broker.remote.wire import LinkDown, Refused
from labq.files import remove
from labq.model import codec
from labq.model.attempt import AttemptSpec, Origin, Prepared, Secrets
from labq.model.code import Reads, load_reads, store_reads
from labq.model.left import Left
from labq.model.outcome import Notice, Outcome
from labq.model.spec import Work
from labq.model.states import State
from labq.model.text import spell_bytes
from labq.reading.listings import make_portable, names_matching
from labq.reading.sources import files_named
from labq.recording.chunks import Chunk
from workers.environment import SET_FOR_EACH_JOB
from workers.remote.parcels import Outbox
from workers.remote.site import Site
from workers.runner.startup import _labq_reads as notes
from workers.workspaces.base import AttemptPaths, HostFault, Superseded, Workspace
from workers.workspaces.own import OwnWorkspace
from workers.workspaces.shared import SharedWorkspace

T = TypeVar("T")

_LINK_POLL_S, _TROUBLE_POLL_S = 0.3, 1.5
_NAMED = 3
_NAMES_A_PARCEL = ("run", "job", "number", "token")


class RemoteWorkspace(Workspace):
    def __init__(self, origin: Origin, site: Site) -> None:
        super().__init__(origin)
        self._site, self._mirror = site, site.mirror(origin, self)
        self._outbox: Outbox | None = None
        self._began = time.monotonic()

    @cached_property
    def _inner(self) -> SharedWorkspace:
        return (OwnWorkspace if self.origin.own_workdir else SharedWorkspace)(self._mirror.origin())

    def refusal(self, host: str) -> str | None:
        return self._mirror.refusal()

    def is_out_of_reach(self) -> bool:
        return False  # jobs go on without the hub

    def fault(self) -> str | None:
        return self._mirror.lack_of_room(self._began) if self._mirror.ready_at_ns else None

    def localized(self, spec: AttemptSpec) -> AttemptSpec:
        respelt = partial(_respelt, self._mirror.respell)
        work = codec.from_plain(Work, respelt(codec.to_plain(spec.work)))
        env = respelt(spec.secrets.env) | self._mirror.environment.variables
        named = Secrets(env, job_env=respelt(spec.secrets.job_env))
        return replace(spec, origin=self._inner.origin, work=work, secrets=named)

    def locate(self, spec: AttemptSpec, prepared: Prepared) -> AttemptPaths:
        if not self._mirror.ready_at_ns:  # before `prepare`, only the job's own folder is asked for
            return SharedWorkspace(replace(self.origin, run_dir=str(self._mirror.run.path))).locate(spec, prepared)
        return self._inner.locate(self.localized(spec), prepared)

    # The beginning

    def prepare(self, spec: AttemptSpec) -> Prepared:
        return self._begin(spec, is_member=False)

    def join(self, spec: AttemptSpec, prepared: Prepared) -> Prepared:
        return self._begin(spec, is_member=True)

    def _begin(self, spec: AttemptSpec, *, is_member: bool) -> Prepared:
        mirror, name = self._mirror, spec.work.job.name
        if why := mirror.refusal(is_patient=True):
            raise HostFault(why)
        job, token = mirror.run.job(name), secrets.token_hex(8)
        mirror.users[self] = names = [name, *spec.work.job.upstream.values()]
        try:
            with ExitStack() as turns:
                for each in sorted(names):
                    with ExitStack() as turn:
                        turn.enter_context(mirror.locks.setdefault(each, threading.Lock()))
                        if each == name or each not in mirror.whole:
                            turns.push(turn.pop_all())
                answer = self._patiently(lambda: self._fill(spec, token, is_member=is_member))
            self._outbox = Outbox(spec, job, answer["token"], at_home := trees.tree_from(answer["trees"][name]))
            prepared = self._inner.prepare(self.localized(spec))
            (job.attempt(spec.number).path / ".token").write_text(answer["token"], "ascii")
            make_portable(job.attempt(spec.number))
        except OSError:
            if why := self.fault():
                raise HostFault(why) from None
            raise
        log = job.attempt(spec.number).log.relative_to(job.path)
        at_home[str(log)] = trees.Entry(FILE)
        if is_member:  # its leader sends these
            at_home.update(self._outbox.files())
        elif prepared.workdir:
            self._outbox.slot = mirror.run.slot(prepared.workdir)
        self._site.outboxes.append(self._outbox)
        checkpoint = prepared.checkpoint and os.path.relpath(prepared.checkpoint, mirror.run.path)
        return replace(prepared, checkpoint=checkpoint, is_mirrored=True)

    def _fill(self, spec: AttemptSpec, token: str, *, is_member: bool) -> dict[str, Any]:
        """Begin the attempt at home, and make its folder and those of the jobs before it as they are there."""
        mirror, name, number = self._mirror, spec.work.job.name, spec.number
        run, job = mirror.run, mirror.run.job(name)
        have = {name: trees.scan(job.path, lambda place: landing.is_earlier(place, number))}
        for each in set(spec.work.job.upstream.values()) - mirror.whole:
            have[each] = trees.scan(run.job(each).path, landing.is_input)
        staging, arrived = Staging(run.incoming(token)), dict[str, trees.Entry]()
        args = {"run": self.origin.run_id, "job": name, "number": number, "token": token, "is_member": is_member}
        args |= {"have": have, "held": staging.held(), "before": landing.token_of(job, number - 1)}

        def take(stream: IO[bytes]) -> None:
            if stream.peek(1):  # type: ignore[attr-defined]
                arrived.update(trees.receive(stream, staging))

        try:
            answer: dict[str, Any] = self._site.hub.call("files.begin", args, receive=take)
        except OSError as error:
            remove(staging.folder)
            raise HostFault(f"{mirror.posting.host.name} could not take the job's files: {error.strerror}") from None
        _check(answer)
        mirror.delivered.discard(name)
        mirror.whole.discard(name)
        if not answer["is_kept"]:
            for path in (job.written, *(job.attempt(earlier).cwd for earlier in range(1, number))):
                remove(path)
        for each, tree in answer["trees"].items():
            for place in have[each].keys() - tree.keys() if each != name or not answer["is_kept"] else ():
                trees.discard(run.job(each).path, place)
        staging.install(run.jobs, arrived)
        remove(staging.folder)
        for each, outcome in answer["outcomes"].items():
            run.job(each).accept(codec.from_plain(Outcome, outcome))
            mirror.whole.add(each)
        for reads in answer["reads"]:
            store_reads(run, codec.from_plain(Reads, reads))
        return answer

    def _patiently(self, call: Callable[[], T]) -> T:
        """Wait for the link however long it is down, and for a hub that is out of room."""
        try:
            while True:
                try:
                    return call()
                except LinkDown:
                    time.sleep(_LINK_POLL_S)
                except Refused as error:
                    text = f"waits for the run directory, and keeps its jobs' files meanwhile: {error}"
                    self._mirror.news[id(self)] = News(text, is_trouble=True)
                    time.sleep(_TROUBLE_POLL_S)
        finally:
            self._mirror.news.pop(id(self), None)

    # The end

    def vacate(self, spec: AttemptSpec) -> list[Notice]:
        if not (outbox := self._outbox) or not outbox.is_running:
            return []
        found = self._wind_up(spec, outbox)
        read = _places_read(outbox) if self._mirror.withheld or self._mirror.unsent else []
        doubts = [self._keep_written(outbox), self._mend_links(outbox)]
        doubts += [self._wanted_secrets(read), self._wanted_variables(spec, read)]
        return [*found, *self._mirror.environment.notices, *filter(None, doubts)]

    def _wind_up(self, spec: AttemptSpec, outbox: Outbox) -> list[Notice]:
        """Stop sending its files in the background, and free its working directory."""
        outbox.is_running = False
        with suppress(ValueError):
            self._site.outboxes.remove(outbox)
        return self._inner.vacate(self.localized(spec))

    def _keep_written(self, outbox: Outbox) -> Notice | None:
        written = self._mirror.watch.news()
        for name, path in written.items():
            place = "/".join("above" if part == ".." else part for part in name.lstrip("/").split("/"))
            remove(kept := trees.reach(outbox.job.path, f"{outbox.job.written.name}/{place}"))
            with suppress(FileNotFoundError):
                os.link(path, kept)
        text = (
            f"On {self._mirror.posting.host.name}, jobs wrote outside their own folders ({_some(written)}). Jobs on "
            "other hosts do not see that, and it came home to written/ in the folder of the job that ended next. "
            "Have jobs write to {out}, or add `workdir: own`."
        )
        return Notice("written_on_host", text) if written else None

    def _mend_links(self, outbox: Outbox) -> Notice | None:
        """Links within a folder of the job's become relative. No other comes home."""
        dropped = []
        for place, entry in outbox.files().items():
            if entry.kind == LINK and outbox.is_unsent(place, entry) and not trees.stays_inside(place, entry.target):
                path = outbox.job.path.resolve() / place
                if trees.stays_inside(place, target := os.path.relpath(os.path.realpath(path), path.parent)):
                    path.unlink()
                    path.symlink_to(target)
                elif "wandb" not in place.split("/"):  # which links to its own log in the home directory
                    dropped.append(place)
        text = f"Links that lead out of their folder did not come home ({_some(dropped)}). Have jobs copy those files."
        return Notice("links_left_out", text) if dropped else None

    def _wanted_variables(self, spec: AttemptSpec, read: list[str]) -> Notice | None:
        """A script that falls back on a default would give another number here than on the hub."""
        used = {*read, *map(os.path.normpath, spec.work.stage.command or ())}
        asked = {name for place, names in self._mirror.unsent.items() if place in used for name in names}
        if not (lacking := sorted(asked - {*os.environ, *self._mirror.environment.variables, *SET_FOR_EACH_JOB})):
            return None
        text = (
            f"Its code reads {_some(lacking)}, which your shell has and jobs on {self._mirror.posting.host.name} do "
            f'not. To pass that on, add `env: {{{lacking[0]}: "${{{lacking[0]}}}"}}`.'
        )
        return Notice("variable_at_home", text)

    def _wanted_secrets(self, read: list[str]) -> Notice | None:
        wanted = [place for place in self._mirror.withheld if any(trees.is_within(it, place) for it in read)]
        text = (
            f"Jobs looked for {_some(wanted)}, which may be secret and is not copied to hosts. Pass that in `env`, "
            "or say where it is there with `labq host add --map`."
        )
        return Notice("kept_at_home", text) if wanted else None

    def part(self, spec: AttemptSpec) -> None:
        if outbox := self._outbox:
            self._wind_up(spec, outbox)
            with suppress(Superseded):
                self._deliver(outbox, lambda: self._to_send(outbox))

    def collect(self, spec: AttemptSpec, outcome: Outcome) -> None:
        if not (outbox := self._outbox):
            return
        self.vacate(spec)
        self._inner.collect(self.localized(spec), outcome)
        mirror, has_succeeded = self._mirror, outcome.state is State.SUCCEEDED
        is_followed = any(stage.after == spec.work.stage.name for stage in mirror.entry.plan.stages.values())
        if (plan := mirror.entry.plan.dataset) and has_succeeded and spec.work.job.seed:
            chunk = Chunk(mirror.dataset, spec.work.job.seed.data, plan.n_frames_per_chunk, plan.format)
            if chunk.receipt():
                remove(outbox.job.path / landing.CHUNK)
                chunk.hand_over(outbox.job.path / landing.CHUNK)
        folder = mirror.posting.paths.left / f"{mirror.run.path.name}.{outbox.token}"
        left = self._leave(spec, outbox, folder) if has_succeeded and not is_followed else {}
        digests = [outcome.reads, *(outcome.went_on_from or {}).values()]
        about = {"outcome": outcome, "reads": list(filter(None, (load_reads(mirror.run, it) for it in digests)))}
        if left:
            sizes = {place: (entry.size, entry.mtime_ns, entry.mode) for place, entry in left.items()}
            about["left"] = Left("", str(folder), sizes)
        try:
            self._deliver(outbox, lambda: self._to_send(outbox, left), **codec.to_plain(about))
        except (Superseded, OSError):
            remove(folder)
            raise
        if has_succeeded and is_followed:  # they may run here
            with suppress(OSError):
                outbox.job.accept(outcome)
                mirror.whole.add(spec.work.job.name)

    def close(self) -> None:
        self._mirror.users.pop(self, None)

    def _leave(self, spec: AttemptSpec, outbox: Outbox, folder: Path) -> Tree:
        """What a metric is read from always comes home."""
        job, patterns = outbox.job, files_named(spec.work.stage.metrics)
        read = {
            f"{top.name}/{name}" for top in (job.out, job.work) for it in patterns for name in names_matching(top, it)
        }
        files = outbox.files().items() if spec.policy.leave else ()
        left = {place: it for place, it in files if it.kind == FILE and outbox.is_to_leave(place) and place not in read}
        try:
            for place in left:
                (folder / place).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    os.link(job.path / place, folder / place)
        except OSError:  # then they come home after all
            remove(folder)
            return {}
        return left

    def _to_send(self, outbox: Outbox, left: Tree | None = None) -> Tree:
        files = outbox.files().items()
        return {
            place: entry
            for place, entry in files
            if place not in (left or ())
            if entry.kind != LINK or trees.stays_inside(place, entry.target) or not outbox.is_unsent(place, entry)
        }

    def _deliver(self, outbox: Outbox, files: Callable[[], Tree], **about: Any) -> None:
        tries, lacked = 0, list[str]()

        def deliver() -> list[str]:
            nonlocal tries
            parcel, tries = outbox.last(files(), about), tries + 1
            if tries > 1:
                room = self._site.hub.call("files.room", {key: parcel.head[key] for key in _NAMES_A_PARCEL})
                parcel.held = room["held"]
                if room["free"] is not None and room["free"] < parcel.size():
                    raise Refused(f"its disk is too full for another {spell_bytes(parcel.size())}. Make room there")
            _check(answer := self._site.put([parcel])[0])
            outbox.arrived(parcel, answer["lacking"])
            return list(answer["lacking"])

        with outbox.live_turn, outbox.checkpoint_turn:
            while lacking := self._patiently(deliver):
                if lacking == lacked:
                    raise OSError(0, f"the run directory does not take {_some(lacking)}")
                lacked = lacking
        self._mirror.delivered.add(outbox.job.path.name)


def _respelt(respell: Callable[[str], str], item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _respelt(respell, each) for key, each in item.items()}
    if isinstance(item, (list, tuple)):
        return [_respelt(respell, each) for each in item]
    return respell(item) if isinstance(item, str) else item


def _places_read(outbox: Outbox) -> list[str]:
    files = outbox.job.attempt(outbox.spec.number).path.glob(f".context*{notes.SUFFIX}")
    lines = (line for path in files for line in notes.decode(path.read_bytes()))
    return [line[1:] for line in lines if line.startswith((notes.OPENED, notes.NAMED, notes.LISTED))]


def _check(answer: dict[str, Any]) -> None:
    if answer.get("is_stale"):
        raise Superseded
    if "fault" in answer:
        raise OSError(0, answer["fault"])


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:_NAMED]) + (", ..." if len(names) > _NAMED else "")
