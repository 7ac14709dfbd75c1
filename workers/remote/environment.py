"""The Python environment of a run's jobs on a host that shares no disk: a copy of the hub's, or one that was named."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from broker.records import RunEntry
from broker.remote.environments import probe
from broker.remote.environments.build import Source, build
from broker.remote.environments.manifest import Manifest, Part, Unfit, manifest_from, parts_from
from broker.remote.environments.serving import CHANGED, FROZEN, Wanted
from broker.remote.layout import Posting
from broker.remote.wire import Hub, Refused
from labq.model import codec
from labq.model.outcome import Notice
from labq.model.spec import Metric, Plan
from labq.model.text import first_few
from labq.reading import events
from workers.gpus import Gpus

_TRIES = 3  # while the hub's environment changes under the copy
_NOT_FOR_JOBS = {"labq", "pip", "wheel"}  # a job imports the worker's labq


@dataclass(frozen=True)
class JobEnvironment:
    python: str
    variables: dict[str, str] = field(default_factory=dict)  # to add to a job's
    notices: list[Notice] = field(default_factory=list)
    folder: Path | None = None  # of a copy. Removing it harms no other
    readers: Path | None = None  # likewise, of what the worker needs to read TensorBoard's files


class _HubSource(Source):
    def __init__(self, hub: Hub, run: str, kind: str, trim: Callable[[int], object]) -> None:
        self._hub, self._args, self._trim = hub, {"run": run, "kind": kind}, trim
        self._interpreter: list[Part] = []

    def manifest(self) -> Manifest:
        return manifest_from(self._hub.call("environment_manifest", {**self._args, "interpreter": False}))

    def interpreter(self) -> list[Part]:
        self._interpreter = parts_from(self._hub.call("environment_manifest", {**self._args, "interpreter": True}))
        return self._interpreter

    def make_room(self, size: int) -> None:
        self._trim(size)

    def fetch(self, parts: list[Part], receive: Callable[[IO[bytes]], None]) -> None:
        args = {**self._args, "interpreter": parts[0] in self._interpreter, "keys": [part.key for part in parts]}
        self._hub.call("environment_parts", args, receive=receive)


def environment_for(
    entry: RunEntry,
    src: Path,
    hub: Hub,
    posting: Posting,
    tell: Callable[[str], None],
    trim: Callable[[int], object],
) -> JobEnvironment:
    """Call it once for a run's generation, so that its jobs here share one. Raises Refused or LinkDown.

    `trim` is asked to make room for so many bytes.

    An editable install of the project still names the hub's folder, which a job's LABQ_SOURCE must therefore list.
    """
    for _ in range(_TRIES):
        try:
            return _environment(entry, src, hub, posting, tell, trim)
        except (Unfit, Refused) as error:
            if str(error) != CHANGED:
                raise Refused(f"{posting.host.name} cannot have the jobs' environment: {error}") from None
    raise Refused(CHANGED)


def _environment(
    entry: RunEntry, src: Path, hub: Hub, posting: Posting, tell: Callable[[str], None], trim: Callable[[int], object]
) -> JobEnvironment:
    def copy(kind: str) -> tuple[Manifest, Path]:
        # Making room for the readers could remove the jobs' copy, which the cache does not hold yet.
        source = _HubSource(hub, entry.id, kind, trim if kind == "jobs" else lambda size: None)
        return (manifest := source.manifest()), Path(build(str(posting.paths.environments), manifest, source, tell))

    wanted = codec.from_plain(Wanted, hub.call("environment", {"run": entry.id}))
    folder = readers = None
    if named := posting.host.python:
        facts = _examine(os.path.expanduser(named))
        _check_torch(facts["torch"], entry.plan, named)
        python, prefix = facts["executable"], Path(facts["prefix"])
        paths = [*(it for it in wanted.python_path if not os.path.isabs(it)), *wanted.editable]
        notices = _other_environment(wanted, facts, f"{named} on {posting.host.name}")
    else:
        _check_torch(wanted.torch, entry.plan, "the hub's environment")
        manifest, folder = copy("jobs")
        python, prefix = str(folder / "bin" / "python"), folder
        paths = [_moved(it, manifest, folder) for it in wanted.python_path]
        notices = _changed_since_submit(wanted)
    if any(_needs_tensorboard(metric) for stage in entry.plan.stages.values() for metric in stage.metrics):
        manifest, readers = copy("readers")
        events.look_also_in(str(readers / manifest.site))
    if wanted.link:
        _link(src / wanted.link, prefix)
    variables = {
        "PATH": f"{os.path.dirname(python)}:{entry.secrets.env.get('PATH') or os.environ.get('PATH', os.defpath)}",
        "CONDA_PREFIX" if (prefix / "conda-meta").is_dir() else "VIRTUAL_ENV": str(prefix),
        "UV_PROJECT_ENVIRONMENT": str(prefix),
        "UV_NO_SYNC": "1",
    }
    if folder:
        variables["PYTHONNOUSERSITE"] = "1"
    if "PYTHONPATH" not in entry.secrets.job_env:
        variables["PYTHONPATH"] = ":".join(os.path.normpath(it.replace(FROZEN, str(src), 1)) for it in paths if it)
    return JobEnvironment(python, variables, notices, folder, readers)


def _moved(path: str, manifest: Manifest, folder: Path) -> str:
    """Empty for a folder that the hub does not have either."""
    for known in sorted(manifest.moves, key=len, reverse=True):
        if Path(path).is_relative_to(known):
            return str(folder / manifest.moves[known] / os.path.relpath(path, known))
    return "" if os.path.isabs(path) else path


def _link(place: Path, prefix: Path) -> None:
    """So that `.venv/bin/python` means what it does on the hub."""
    if place.is_symlink() or not place.exists():
        place.parent.mkdir(parents=True, exist_ok=True)
        new = place.with_name(f".{place.name}.{os.getpid()}.{threading.get_ident()}")
        new.symlink_to(prefix)
        new.replace(place)


def _needs_tensorboard(metric: Metric | None) -> bool:
    return metric is not None and (bool(metric.tensorboard) or _needs_tensorboard(metric.fallback))


def _examine(named: str) -> codec.Json:
    try:
        return probe.ask(f"{named}/bin/python" if os.path.isdir(named) else named, dict(os.environ))
    except ValueError as error:
        raise Unfit(
            f"{named} does not run there ({error}). Add the host again with another --python, or with --python ''."
        ) from None


def _check_torch(torch: Mapping[str, str] | None, plan: Plan, where: str) -> None:
    if torch is None or all(stage.resources.gpus == 0 for stage in plan.stages.values()) or not (gpus := Gpus()).cards:
        return
    has = f"{where} has torch {torch.get('__version__', '')}"
    otherwise = "add the host with --python and an environment that has one, or set `resources: {gpus: 0}`"
    if not (cuda := torch.get("cuda")):
        raise Unfit(
            f"{has}, which is built without CUDA and would leave its cards idle. Install a CUDA build, {otherwise}."
        )
    # Within one major release of CUDA, a newer build runs on an older driver.
    if gpus.cuda and int(cuda.partition(".")[0]) > int(gpus.cuda.partition(".")[0]):
        raise Unfit(
            f"{has}, which is built for CUDA {cuda}, and the host's driver supports only {gpus.cuda}. Install a build "
            f"for CUDA {gpus.cuda} or older, {otherwise}."
        )


def _other_environment(wanted: Wanted, facts: codec.Json, where: str) -> list[Notice]:
    ours = {"Python": facts["machine"]["version"], **facts["packages"]}
    hubs = {name: it for name, it in {"Python": wanted.version, **wanted.packages}.items() if name not in _NOT_FOR_JOBS}
    differences = [f"{name} {ours[name]}, not {it}" for name, it in hubs.items() if ours.get(name, it) != it]
    if lacking := [*sorted(hubs.keys() - ours.keys()), *filter(os.path.isabs, wanted.python_path)]:
        differences.append(f"no {first_few(lacking, 10)}")
    if not differences:
        return []
    text = (
        f"It ran with {where}, which differs from the hub's environment: it has {'; '.join(differences)}. "
        "For a copy of the hub's, add the host again with --python ''."
    )
    return [Notice("other_environment", text)]


def _changed_since_submit(wanted: Wanted) -> list[Notice]:
    now = wanted.packages
    changes = [f"{name} {now[name]}, not {it}" for name, it in wanted.submitted.items() if now.get(name, it) != it]
    text = (
        f"The hub's environment changed after the submit, and this job had {'; '.join(changes)}. "
        "Other jobs of the run may have had the earlier versions. Submit again if that matters."
    )
    return [Notice("environment_changed", text)] if changes else []
