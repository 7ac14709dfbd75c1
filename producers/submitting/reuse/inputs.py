"""What a run's jobs are given, beside their own parameters. Each submit and resume records that anew.

An outcome names the records that it ran under, so a resume that changed `env` or `python` misleads nobody.
"""

from __future__ import annotations

import json
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import labq
from broker import cluster
from labq.files import write_text
from labq.model import codec
from labq.model.spec import Stage
from producers.source.snapshot import Snapshot
from producers.submission import Submission
from producers.submitting.reuse.data import NamedPaths, linked, stamp
from producers.submitting.reuse.packages import installed
from producers.submitting.reuse.variables import Signer, job_variables
from results.rundir import RunDir

FORMAT = 1
MOST_JOBS = 20_000  # of a run, whose paths are stamped
MOST_PATHS = 20_000
KEY = "the key in LABQ_HOME"
_NO_LINKS = "what the frozen source links to was not recorded"


@dataclass(frozen=True)
class Inputs:
    """Values are digests, under names that a message can use."""

    since_ns: int  # when the source was frozen. Data that changed later is not known to be what a job read
    source: str | None
    common: dict[str, str]
    stages: dict[str, dict[str, str]]
    links: dict[str, str]  # originals, by place
    environments: list[str]  # that are linked
    folders: list[str]  # of code outside the project
    stamps: dict[str, str]  # by a path's digest, since one from `env` may be secret
    doubt: str | None = None  # why this is not the whole of it


def gather(submission: Submission, snapshot: Snapshot | None, run: RunDir | None, sign: Signer) -> Inputs:
    """Without a snapshot, the links are those that `run` was frozen with."""
    plan, since_ns, doubt = submission.plan, time.time_ns(), None
    links: dict[str, str] = {}
    environments: list[str] = []
    if snapshot:
        links, environments = linked(snapshot, submission)
        if run:  # by the file server's clock too
            since_ns = min(since_ns, run.private.stat().st_mtime_ns, run.src.lstat().st_mtime_ns)
    elif run and (before := max(stored_inputs(run).values(), key=lambda it: it.since_ns, default=None)):
        links, environments, since_ns = before.links, before.environments, before.since_ns
        doubt = None if since_ns else _NO_LINKS
    else:
        doubt, since_ns = _NO_LINKS, 0
    named, paths = NamedPaths(submission), set()
    for job in submission.jobs[:MOST_JOBS]:
        paths |= named.of(job)
        if len(paths) > MOST_PATHS:
            break
    search_path = (os.environ | submission.env).get("PATH")
    programs = {name: _program(stage, search_path) for name, stage in plan.stages.items()}
    found = installed(submission, environments, [*filter(None, programs.values()), *paths])
    common = {
        KEY: "",
        "the cluster": "local" if cluster.is_local() else cluster.name(),
        "labq's version": labq.__version__,
        "the interpreter": [plan.python, plan.python_on_path, found.version],
        "the folders that Python imports from": found.folders,
        "`workdir` or `shared`": [plan.own_workdir, plan.shared],
        "`track`": codec.to_plain(plan.track),
        **{f"the package {name}": copies for name, copies in found.packages.items()},
        **{f"the variable {name}": value for name, value in job_variables(submission).items()},
    }
    stages = {name: _work(stage, programs[name]) for name, stage in plan.stages.items()}
    return Inputs(
        since_ns,
        run.read_info().source_digest if run else None,
        {name: sign([name, it]) for name, it in common.items()},
        {stage: {name: sign(it) for name, it in work.items()} for stage, work in stages.items()},
        links,
        environments,
        found.folders,
        {sign(path): stamp(path) for path in (*links.values(), *found.folders, *paths)},
        doubt or (None if found.version else f"{plan.python} did not say which packages it has"),
    )


def _program(stage: Stage, search_path: str | None) -> str | None:
    """The one that its command finds on the PATH, unless that is the run's Python."""
    word = stage.command[0] if stage.command else "python"
    return None if "/" in word or word in ("python", "python3") else shutil.which(word, path=search_path)


def _work(stage: Stage, program: str | None) -> dict[str, object]:
    booked = stage.resources
    return {
        "the command": [stage.command, stage.function, stage.is_trainer, stage.args_style, stage.uses_hydra],
        "the program that it starts": program and [program, stamp(program)],
        "the template": codec.to_plain(stage.template),
        "the number of ranks, cards or cores": [booked.ranks, booked.nodes, booked.gpus, booked.cpus],
        "the backend": stage.backend,
    }


def store_inputs(run: RunDir, generation: str, inputs: Inputs) -> None:
    _folder(run).mkdir(exist_ok=True)
    write_text(_folder(run) / f"{generation}.json", json.dumps({"format": FORMAT, **codec.to_plain(inputs)}))


def stored_inputs(run: RunDir) -> dict[str, Inputs]:
    """By generation. One that is damaged, or a later release's, is left out, and so its jobs run again."""
    found = {}
    for path in _folder(run).glob("*.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if (stored := json.loads(path.read_bytes()))["format"] == FORMAT:
                found[path.stem] = codec.from_plain(Inputs, stored)
    return found


def _folder(run: RunDir) -> Path:
    return run.private / "inputs"
