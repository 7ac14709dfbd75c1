"""Cancel, pause, resume and rerun: the question to ask first, and the command that does it."""

from __future__ import annotations

import os
from typing import Literal

import msgspec

from broker import settings
from labq.errors import BadInput
from labq.model.codec import Json
from labq.model.states import State
from labq.model.text import counted, shorten
from producers.commands.ui.shelf import Shelf
from producers.commands.ui.terminal import run_labq, spell
from results.view import RunView

_ENVIRONMENT = "Jobs get the environment of the terminal in which `labq ui` was started."


class Action(msgspec.Struct):
    run: str
    verb: Literal["cancel", "pause", "stop", "resume", "rerun"]  # `stop` is `pause --now`
    jobs: list[str] = []  # one to cancel, or any to rerun. Empty for the whole run
    resnapshot: bool = False
    confirmed: bool = False


def act(shelf: Shelf, asked: Action) -> Json:
    """Gives `ask` and does nothing, if there is something to ask and it is not `confirmed`. Otherwise gives `said`."""
    opened = shelf.open(asked.run)
    opened.expire()
    snapshot = opened.current()
    view = snapshot.view
    states = [view.outcome(job).state for job in (map(snapshot.job, asked.jobs) if asked.jobs else view.jobs)]
    words = _command(view, asked)
    if not asked.confirmed and (questions := _questions(view, asked, states)):
        is_restart = asked.verb == "rerun" or (asked.verb == "resume" and not _is_paused(view))
        return {
            "ask": questions,
            "command": shorten(spell(words), 600),
            "can_resnapshot": is_restart and view.plan.frozen,
        }
    try:
        project = view.plan.source if os.path.isdir(view.plan.source) else None
        return {"said": run_labq([words[0], "--yes", *words[1:]], project)}
    finally:
        opened.expire()


def _command(view: RunView, asked: Action) -> list[str]:
    run = str(view.run.path)
    if asked.jobs[1:] and asked.verb != "rerun":
        raise BadInput("Only a rerun takes several jobs.")
    if asked.verb == "cancel":
        return ["cancel", run, *(["--", *asked.jobs] if asked.jobs else [])]
    if asked.verb in ("pause", "stop"):
        return ["pause", run, *(["--now"] if asked.verb == "stop" else [])]
    reruns = [f"--rerun={name}" for name in asked.jobs or ["all"]] if asked.verb == "rerun" else []
    return ["resume", run, "--detach", *(["--resnapshot"] if asked.resnapshot else []), *reruns]


def _questions(view: RunView, asked: Action, states: list[State]) -> list[str]:
    running, owner = states.count(State.RUNNING), view.info.user
    lines = [f"This is {shorten(owner, 40)}'s run."] if owner != settings.user() else []
    lost = f"This stops {counted(running, 'running job')}. Work since the last checkpoint is lost."
    if asked.verb == "cancel":
        left = counted(sum(not state.is_final for state in states), "job")
        lines += [*([lost] if running else []), f"This cancels {left}. Results so far stay, and Resume runs the rest."]
    elif asked.verb == "stop" and running:
        lines += [lost, "Stopped jobs run again when you resume."]
    elif asked.verb == "rerun":
        lines.append(f"This starts {counted(len(states), 'job')} afresh, with any later stages.")
        lines += ["Old results and files are deleted once the new jobs have succeeded.", _ENVIRONMENT]
    elif asked.verb == "resume" and not _is_paused(view):
        lines += [
            f"This runs {counted(sum(not state.is_good for state in states), 'job')} that did not succeed.",
            _ENVIRONMENT,
        ]
    return lines


def _is_paused(view: RunView) -> bool:
    return bool(view.progress and view.progress.paused_by)
