"""Deciding how each job starts, learning from how it went, and keeping the parents few."""

from __future__ import annotations

import hashlib
import math
import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from workers.environment import EGL_VARIABLES
from workers.launch import MARK, Launch
from workers.runner.gate import is_native
from workers.warm.command import Command, parse
from workers.warm.parents import Parent
from workers.warm.profiles import WORTHWHILE, ImportProfile, ProfileCache, read_note, take_note

if TYPE_CHECKING:
    from workers.runner.forked import Program
    from workers.runner.parent import Recipe
    from workers.runner.startup._labq_watch import Note

MAX_PARENTS = 8
IDLE_S = 120.0
SETTLED_S = 0.75  # without an import, after which a first job is taken to have its libraries
MAX_LOSSES = 3  # of one run's parents, after which it does without
PATIENCE_S = 60.0  # for a parent's start, on top of ten times what its imports took a job
# A parent has none of these, and preloads no library that reads one.
PER_JOB = frozenset(
    {"LABQ_JOB_DIR", "LABQ_OUT", "LABQ_ATTEMPT", "LABQ_CONTEXT", "LABQ_STACKS_AT", MARK}
    | {"CUDA_VISIBLE_DEVICES", "LABQ_GPU_UUIDS", *EGL_VARIABLES}
    | {"RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT", "PET_MASTER_PORT"}
    | {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}
    | {"WANDB_SWEEP_PARAM_PATH", "WANDB_DIR", "PL_TRAINER_DEFAULT_ROOT_DIR"}
)
# Python, the loader or the C library reads these as a process starts, so a fork is too late to set them.
_READ_AT_START = re.compile(r"(PYTHON|LD_|LC_|MALLOC_|GLIBC_|LABQ_|OPENSSL_).*|LANG|LANGUAGE|TZ|HOME")
_OF_SLOT = ("PWD", "LABQ_FROZEN")
_CALL_MODULES = ["json", "signal", "collections.abc", "functools", "types"]  # what runner/call.py begins with


@dataclass
class FirstJob:
    """A cold job that is showing what its script imports."""

    launch: Launch
    warm_start: Callable[[ImportProfile], Start]
    draft: Path
    seen: Note | None = None  # the draft at the last look
    changed_at: float = 0.0  # of the draft, on the monotonic clock; infinite once it has a parent
    parent: Parent | None = None


@dataclass
class Script:
    """What one run knows about one of its commands or functions."""

    cache: ProfileCache
    profile: ImportProfile | None
    is_recalled: bool  # its profile came from an earlier run
    first: FirstJob | None = None


@dataclass(frozen=True)
class Start:
    """How one job is to start. With no `program` it starts cold, and with no `parent` so does its runner."""

    why: str = ""  # it is cold
    parent: Parent | None = None
    program: Program | None = None
    script: Script | None = None  # that is to learn from it
    patience_s: float = PATIENCE_S
    draft: Path | None = None  # where it tells of its imports while it runs

    def variables(self, launch: Launch) -> dict[str, str]:
        """Those that have a cold job take notes."""
        paths = {"LABQ_NOTE": self.script and launch.private("note"), "LABQ_DRAFT": self.draft}
        return {name: str(path) for name, path in paths.items() if path}


def runner_environment(env: dict[str, str]) -> dict[str, str]:
    """The interpreter may need the job's libraries, but a runner must not import the job's modules."""
    return {name: env[name] for name in env if not name.startswith("PYTHON") or name == "PYTHONHOME"}


class Starts:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scripts: dict[tuple[str, Command, str | None], Script] = {}  # by run key, command and function
        self._parents: dict[tuple[str, Hashable], Parent] = {}  # by run key, and all that a parent was started with
        self._leaving: list[Parent] = []
        self._losses: Counter[str] = Counter()
        self._preparing = threading.Thread()

    def choose(self, launch: Launch, argv: list[str], env: dict[str, str]) -> Start:
        if not launch.run_key or not launch.warm:
            return Start("`warm` is false")
        if sys.platform != "linux":
            return Start("warm start needs Linux")
        if self._losses[launch.run_key] >= MAX_LOSSES:
            return Start(f"{MAX_LOSSES} of its run's parents have died")
        try:
            if not (parsed := parse(argv, launch.python)):
                return self._cold(launch, env, "it is not `python script.py` or `python -m module`", None)
            for name in sorted(launch.own_variables - _per_job(launch)):
                if str(launch.job.path) in env[name] or str(launch.out) in env[name]:  # no two jobs share a parent
                    return self._cold(launch, env, f"{name} is read as a process starts, and is the job's own", None)
            script = self._script(launch, parsed[0])
            if not (profile := script.profile):
                start = self._cold(launch, env, "no job has shown yet what it imports", script)
                if script.first:
                    return start
                warm_start = partial(self._warm, launch, argv, env, parsed, script)
                script.first = first = FirstJob(launch, warm_start, script.cache.new_draft())
                return replace(start, draft=first.draft)
            if profile.veto:
                return self._cold(launch, env, profile.veto, None)
            if not profile.is_worthwhile:
                return self._cold(launch, env, "its jobs are too long to gain", script)
            return self._warm(launch, argv, env, parsed, script, profile)
        except (OSError, ValueError):  # without a parent, the runner finds out what is wrong
            return Start("its parent could not be started")

    def learn(self, launch: Launch, start: Start, seconds: float, *, succeeded: bool) -> None:
        if not (script := start.script):
            return
        note = take_note(launch.private("note"))
        if start.draft:
            script.first = None
            with suppress(OSError):
                start.draft.unlink()
        if not (note or succeeded):
            return
        with self._lock:
            before = script.profile
            profile = replace(before or ImportProfile(), seconds=seconds)
            if note:
                profile = profile.extended(note, launch.cwd, str(launch.job.path))
            script.profile = profile
            if start.parent:
                start.parent.used_at = time.monotonic()
        if not profile.veto and not (before and profile.decides_like(before)):
            script.cache.keep(profile)

    def prepare(self, has_more_jobs: Callable[[str], bool]) -> None:
        """Have parents import while their scripts' first jobs run, so that the next ones need not wait for that."""
        with_first = [script for script in [*self._scripts.values()] if script.first and not script.profile]
        if with_first and not self._preparing.is_alive():  # a disk may stall, and a heartbeat must not
            self._preparing = threading.Thread(target=self._prepare, args=[with_first, has_more_jobs], daemon=True)
            self._preparing.start()

    def _prepare(self, scripts: list[Script], has_more_jobs: Callable[[str], bool]) -> None:
        for script in scripts:
            if script.profile or not (first := script.first):
                continue
            launch = first.launch
            if (draft := read_note(first.draft)) != first.seen:
                first.seen, first.changed_at = draft, time.monotonic()
            elif draft and time.monotonic() - first.changed_at >= SETTLED_S and has_more_jobs(launch.run_key):
                earlier, first.changed_at = first.parent, math.inf
                with suppress(OSError, ValueError):  # the next job tries again, and says so
                    profile = ImportProfile().extended(draft, launch.cwd, str(launch.job.path))
                    first.parent = first.warm_start(profile).parent
                if earlier and earlier is not first.parent:  # it lacks a library that the job has imported since
                    with self._lock:
                        self._dismiss(earlier)

    def veto(self, start: Start, why: str) -> None:
        """A job had to start again. If what misled it came from an earlier run, the next run learns anew."""
        assert start.script and start.script.profile
        with self._lock:
            start.script.profile = profile = replace(start.script.profile, veto=why)
        if start.script.is_recalled:
            start.script.cache.forget()
        else:
            start.script.cache.keep(profile)

    def lose(self, launch: Launch, parent: Parent) -> None:
        """It has died, or does not answer."""
        with self._lock:
            # Else another job has reported it, or it was dismissed between this job's choice and its request.
            if parent in self._parents.values():
                parent.process.kill()
                self._losses[launch.run_key] += 1
                self._dismiss(parent)

    def keep_only(self, runs: Container[str]) -> None:
        """Let go of all that belongs to other runs, and of idle parents."""
        if not self._lock.acquire(timeout=0.1):  # its holder may wait for a stalled disk, and a heartbeat must not
            return
        try:
            now = time.monotonic()
            for (run, _), parent in list(self._parents.items()):
                # A job that gains from its parent may run this long, and the next one needs that parent too.
                if run not in runs or now - parent.used_at > IDLE_S + parent.import_s / WORTHWHILE:
                    self._dismiss(parent)
            self._scripts = {key: script for key, script in self._scripts.items() if key[0] in runs}
            self._losses = Counter({run: count for run, count in self._losses.items() if run in runs})
            self._leaving = [parent for parent in self._leaving if not parent.has_left()]
        finally:
            self._lock.release()

    def _dismiss(self, parent: Parent) -> None:
        """Unless that was done already. Call it with the lock held."""
        for key in [key for key, each in self._parents.items() if each is parent]:
            self._parents.pop(key).dismiss()
            self._leaving.append(parent)

    def _parent(self, launch: Launch, key: Hashable, create: Callable[[], Parent]) -> Parent:
        run = launch.run_key
        with self._lock:
            if (run, key) not in self._parents:
                if len(self._parents) >= MAX_PARENTS:
                    self._dismiss(min(self._parents.values(), key=lambda parent: parent.used_at))
                self._parents[run, key] = create()
            return self._parents[run, key]

    def _script(self, launch: Launch, command: Command) -> Script:
        key = (launch.run_key, command, launch.function)
        if script := self._scripts.get(key):
            return script
        native = sorted(item for item in launch.env.items() if is_native(item[0]) or item[0] == "LABQ_PRELOAD")
        project = str(launch.source or launch.cwd)
        cache = ProfileCache(command, launch.function, project, _digest(launch, command), native)
        profile = cache.recall()
        with self._lock:
            return self._scripts.setdefault(key, Script(cache, profile, is_recalled=profile is not None))

    def _cold(self, launch: Launch, env: dict[str, str], why: str, script: Script | None) -> Start:
        """The job gets an interpreter of its own, but its runner need not."""

        def create() -> Parent:
            return Parent(
                [launch.python, "-S"], launch.src or launch.cwd, runner_environment(_shared(launch, env)), None
            )

        return Start(why, self._parent(launch, launch.python, create), script=script)

    def _warm(
        self,
        launch: Launch,
        argv: list[str],
        env: dict[str, str],
        parsed: tuple[Command, list[str]],
        script: Script,
        profile: ImportProfile,
    ) -> Start:
        command, arguments = parsed
        shared, python = _shared(launch, env), [command.python, *command.flags]
        own = {name: env[name] for name in _per_job(launch).intersection(env)}
        if launch.src:  # one parent serves all slots. It starts in src/, and each job moves to its own
            own |= {name: env[name] for name in _OF_SLOT}
            shared |= dict.fromkeys(_OF_SLOT, str(launch.src))
        recipe: Recipe = {
            "argv": [*python, launch.function or command.script or command.module or ""],
            "modules": _CALL_MODULES if launch.function else ["runpy"] if command.module else [],
            "libraries": profile.libraries,
            "varying": sorted({*own, *profile.varying}),
            "refused": [],
        }
        cards = env.get("CUDA_VISIBLE_DEVICES", "")
        untimed = {**recipe, "libraries": [(each["name"], sorted(each["env"].items())) for each in profile.libraries]}
        key = (frozenset(shared.items()), bool(cards), shared["PWD"], repr(untimed))
        # With the first job's cards, so that a library which touches them on import shows it, and touches no other.
        parent = self._parent(
            launch,
            key,
            lambda: Parent(python, launch.src or launch.cwd, shared | {"CUDA_VISIBLE_DEVICES": cards}, recipe),
        )
        program: Program = {
            "script": command.script,
            "module": command.module,
            "arguments": arguments,
            "argv": argv,
            "env": {"CUDA_VISIBLE_DEVICES": None} | own,
            "folders": [*profile.folders, "."] if launch.function else profile.folders,
            "note": str(launch.private("note")),
            "restart": str(launch.private("restart")),
        }
        return Start("", parent, program, script, PATIENCE_S + 10 * profile.import_s)


def _per_job(launch: Launch) -> frozenset[str]:
    """The variables that a job gets after the fork. Each value of any other has a parent of its own."""
    return PER_JOB | {name for name in launch.own_variables if not (_READ_AT_START.fullmatch(name) or is_native(name))}


def _shared(launch: Launch, env: dict[str, str]) -> dict[str, str]:
    """A parent's environment. It has room for a mark, which each runner overwrites with its own."""
    own = _per_job(launch)
    return {name: value for name, value in env.items() if name not in own} | {MARK: "-" * len(env[MARK])}


def _digest(launch: Launch, command: Command) -> str:
    """Of the file that the job starts in, if that is in the project: an edited script is learnt anew."""
    parts = (launch.function or command.module or "").replace(":", ".").split(".")
    files = [f"{os.sep.join(parts[:length])}.py" for length in range(len(parts), 0, -1)]
    for file in [command.script] if command.script and not launch.function else files:
        with suppress(OSError):
            return hashlib.sha256(Path(launch.cwd, file).read_bytes()).hexdigest()
    return ""


STARTS = Starts()  # the worker's
