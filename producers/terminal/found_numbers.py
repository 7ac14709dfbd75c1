"""For a run with no metrics: the numbers in its jobs' output, as lines of a config that would read them."""

from __future__ import annotations

import json
import os
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from labq.model import wandb_agent
from labq.model.spec import MAIN_STAGE, Metric, Plan
from labq.model.states import State
from labq.model.text import without_escapes
from labq.reading.matching import TooSlow
from labq.reading.patterns import Pattern
from producers.config.starter.draft import spell
from producers.config.starter.labels import SLOT, Label, goal_of, labels_in
from producers.paths import short_path
from results.view import RunView

_TAIL_BYTES = 1 << 18  # of each log
_LINE_CHARS = 500
_MAX_SHAPES = 500  # lines that differ in more than their numbers
_MAX_TRIED = 40
_MAX_SHOWN = 8
_BUDGET_S = 1.0  # for seeing that the other jobs print the same

_NUMBER = re.compile(
    r"(?:\w[\w.]{0,20}\(|['\[])?(?<![\w.@])(?<!\w-)"
    r"(-?(?:[0-9]+(?:,[0-9]{3})*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|nan\b)(?![0-9]|\.[0-9])"
)
_BAR = re.compile(r"%\||[━█]|\[=+>?\.*\]|[0-9](it/s|s/it)")
_COUNTER = re.compile(
    r"(^|_)(epoch|step|iter|iteration|batch|episode|update|seed|rank|pid|port|line|version|python|torch|cuda|lr"
    r"|learning_rate|time|timestamp|elapsed|eta|took|runtime|second|sps|fps|mfu|in|at|of|to|for|from|with|using)s?$"
)
_THEN = "This fills the table, and runs no job again that has succeeded:"

Found = dict[Metric, tuple[Label, str]]  # with the number as it was printed


def suggest_metrics(view: RunView, config: str | None) -> str | None:
    """`config` is the file, if it alone gives this run's jobs. None if there is nothing to suggest."""
    plan = view.plan
    if plan.kind == "record" or plan.dept or wandb_agent.is_sweep(plan):
        return None
    if any(stage.metrics for stage in plan.stages.values()):
        return None
    succeeded = [job for job in view.jobs if view.outcome(job).state is State.SUCCEEDED]
    if not succeeded or any(outcome.metrics for outcome in view.outcomes.values()):
        return None
    for stage in reversed(plan.stages):
        if found := _common([view.run.job(job.name).log for job in succeeded if job.stage == stage]):
            run = short_path(view.run.path, quoted=True)
            if config and stage == MAIN_STAGE:
                lines = _to_paste(found, config, f"labq {plan.kind} {shlex.quote(config)} --resume {run}", plan)
            else:
                lines = _to_set(found, "metrics" if stage == MAIN_STAGE else f"stages.{stage}.metrics", run)
            return "\n".join(["The table has no metrics. The jobs' output has these numbers:", *lines])
    return None


def _to_paste(found: Sequence[tuple[Label, str]], config: str, command: str, plan: Plan) -> list[str]:
    lines = [f"  {spell(label.metric.name)}: {label.source()}  # {number}" for label, number in found]
    if (goal := found[0][0]).is_validation and goal.is_measure and not plan.goal:
        lines.append(goal.as_goal())
    return ["", "metrics:", *lines, "", f"Paste those that you want into {config}. {_THEN}", f"  {command}"]


def _to_set(found: Sequence[tuple[Label, str]], key: str, run: str) -> list[str]:
    options = []
    for metric in (label.metric for label, _ in found):
        source = json.dumps({"regex": metric.regex}) if metric.regex else metric.text
        options.append("--set " + _quoted(f"{key}.{metric.name}={source}"))
    shown = [f"  {label.metric.name} = {number}" for label, number in found]
    return [*shown, _THEN, " \\\n    ".join([f"  labq resume {run}", *options])]


def _quoted(word: str) -> str:
    """For a shell. Labels from a printed dict have single quotes, which `shlex.quote` makes hard to read."""
    return f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)


def _common(logs: Sequence[Path]) -> list[tuple[Label, str]]:
    """Those that every log has, since a job without one of its metrics counts as failed. The likeliest come first."""
    deadline = time.monotonic() + _BUDGET_S
    found = numbers_in_log(logs[0]) if logs else {}
    # In strides, so that the jobs that there is time for come from all over a large run.
    for log in (log for start in range(16) for log in logs[1:][::-1][start::16]):
        if not found or time.monotonic() > deadline:
            break
        others = numbers_in_log(log)
        found = {metric: each for metric, each in found.items() if metric in others}
    goal = goal_of([label for label, _ in found.values()])
    ranked = sorted(found.values(), key=lambda each: (each[0] != goal, not each[0].is_measure))
    named: dict[str, tuple[Label, str]] = {}
    for each in ranked:
        named.setdefault(each[0].metric.name, each)
    return list(named.values())[:_MAX_SHOWN]


def numbers_in_log(log: Path) -> Found:
    """The labelled numbers near the end of a log, in its order. Each metric does read its number."""
    lines = _tail(log)
    found: Found = {}
    tried: set[Metric] = set()
    for index, label, number in _candidates(lines):
        if label.metric in tried:
            continue
        tried.add(label.metric)
        pattern = Pattern.of(label.metric)
        assert pattern
        with suppress(TooSlow, OSError):
            # A metric keeps the last match, so no later line may have one: `acc: {}` also reads `test acc: 1`.
            read = pattern.numbers_in(f"{lines[index]}\n")[-1:]
            is_own = list(map(str, read)) == [str(float(number.replace(",", "")))]
            if is_own and not pattern.numbers_in("\n".join([*lines[index + 1 :], ""])):
                found[label.metric] = label, number
        if len(tried) == _MAX_TRIED:
            break
    return dict(reversed(found.items()))


def _candidates(lines: Sequence[str]) -> Iterator[tuple[int, Label, str]]:
    """From the last number to the first, each with the index of its line."""
    shapes: set[str] = set()
    for index in reversed(range(len(lines))):
        if len(shapes) == _MAX_SHAPES:
            return
        line = lines[index]
        if len(line) > _LINE_CHARS or _BAR.search(line) or (shape := _NUMBER.sub(SLOT, line)) in shapes:
            continue
        shapes.add(shape)
        numbers = _NUMBER.findall(line)
        for label in reversed([*labels_in(shape)]):
            number = numbers[label.slot]
            # A whole number counts something, unless its name says otherwise.
            is_whole = not re.search(r"\.[0-9]|[eE]", number) and not re.search(rf"\b{number} ?%", line)
            is_count = is_whole or _COUNTER.search(label.metric.name)
            if label.metric.name and (label.is_measure or not is_count):
                yield index, label, number.removesuffix(".")


def _tail(log: Path) -> list[str]:
    try:
        with open(log, "rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            text = file.read(_TAIL_BYTES).decode(errors="replace").replace(SLOT, " ")
    except OSError:
        return []
    return re.split(r"[\r\n]+", without_escapes(text))[1 if start else 0 :]
