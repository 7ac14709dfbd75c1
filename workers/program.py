"""The last step before a job's process: its command and its whole environment, under a runner or in a terminal."""

from __future__ import annotations

import json
import os

from labq.model import codec
from labq.model.attempt import Command
from workers.frozen import environment_guards
from workers.launch import MARK, Launch
from workers.warm.parents import RUNNER


def argv_of(launch: Launch) -> list[str]:
    return [launch.python, str(RUNNER / "call.py"), launch.function] if launch.function else launch.argv or []


def set_up(launch: Launch, mark: str) -> tuple[list[str], dict[str, str]]:
    """Write the job's context and the record of its command. Returns argv and environment, or raises ValueError."""
    argv, env = argv_of(launch), _environment(launch, mark)
    if not argv or not argv[0]:
        raise ValueError("the command is empty")
    if "\0" in "".join([*argv, *env, *env.values()]):
        raise ValueError("an argument or an environment variable holds a NUL character")
    attempt = launch.dir
    info = {  # read by labq.injob
        "run_dir": launch.run_dir,
        "job_dir": launch.job.path,
        "out": launch.out,
        "attempt": launch.attempt,
        "params": launch.params,
        "logged": attempt.logged,
        "returned": attempt.returned,
        "stop_file": launch.private("stop"),
        "raised": attempt.raised,
        "group": launch.is_group,
        "trainer": launch.is_trainer,
        "track": codec.to_plain(launch.track),
    }
    launch.private("context", ".json").write_text(json.dumps(info, default=str), encoding="ascii")
    if not launch.rank:
        command = Command(argv, str(launch.cwd), launch.shown_env, launch.params if launch.function else None)
        attempt.command.write_text(codec.dumps(command) + "\n", encoding="ascii")
    return argv, env


def _environment(launch: Launch, mark: str) -> dict[str, str]:
    env = {
        "PYTHONUNBUFFERED": "1",
        # Lightning jobs that start together in one folder would take the same lightning_logs/version_N.
        "PL_TRAINER_DEFAULT_ROOT_DIR": str(launch.out),
        **{name: value for name, value in launch.env.items() if name not in ("LABQ_SOURCE", "LABQ_FROZEN")},
        "PWD": str(launch.cwd),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(RUNNER / "startup"), launch.env.get("PYTHONPATH")])),
        "LABQ_JOB_DIR": str(launch.job.path),
        "LABQ_OUT": str(launch.out),
        "LABQ_ATTEMPT": str(launch.attempt),
        "LABQ_CONTEXT": str(launch.private("context", ".json")),
        MARK: mark,
    }
    if launch.source:
        env.update(LABQ_SOURCE="\n".join([str(launch.source), *launch.former_sources]), LABQ_FROZEN=str(launch.cwd))
        env = environment_guards(launch) | env
    return env
