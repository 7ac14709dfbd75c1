"""The hub's answers to a worker that needs an environment. Only that of an open run is served."""

from __future__ import annotations

import json
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from broker.records import RunEntry
from broker.remote.environments import probe
from broker.remote.environments.interpreter import survey_interpreter
from broker.remote.environments.manifest import Manifest, Unfit
from broker.remote.environments.parts import Changed, Shipment, file_at
from broker.remote.environments.survey import Survey, own_facts, survey_readers
from broker.remote.wire import Call, Handler, Refused
from labq.model.codec import Json, to_plain
from labq.model.paths import RunPaths
from labq.model.spec import Stage

CHANGED = "the hub's environment keeps changing while it is copied. Let the installation there end, and resume the run."
_FRESH_S = 5.0  # for which one look at an environment serves all hosts
_KEPT = 4  # such looks


@dataclass(frozen=True)
class Wanted:
    """What a run's jobs have on the hub."""

    version: str  # of Python
    packages: dict[str, str]
    submitted: dict[str, str]  # the packages as they were at submit
    torch: dict[str, str] | None
    python_path: list[str]  # the entries of PYTHONPATH; those in the frozen source begin with FROZEN
    editable: list[str]  # the folders of the frozen source from which an editable install imports
    link: str | None  # where the environment lies in the project


FROZEN = "{src}"


class _Run:
    """The environment of one run's jobs."""

    def __init__(self, entry: RunEntry) -> None:
        self._entry, self._src = entry, RunPaths(entry.dir).src
        self._env = (entry.secrets.base_env or dict(os.environ)) | entry.secrets.env
        pythons = {os.path.dirname(it): it for it in map(self._python_of, entry.plan.stages.values())}
        if len(pythons) > 1:
            raise Unfit(
                f"its stages use {' and '.join(sorted(pythons.values()))}, and a host gets one environment for a run. "
                "Set `python` to one, and begin each command with `python`."
            )
        [python] = pythons.values()
        try:
            self.facts = probe.ask(python, self._env, entry.plan.source if os.path.isdir(entry.plan.source) else "/")
        except ValueError as error:
            raise Unfit(f"{python} does not run on the hub ({error}). Mend that, or set `python`.") from None

    def _python_of(self, stage: Stage) -> str:
        """The one that its command would use on the hub."""
        plan, program = self._entry.plan, (stage.command or ["python"])[0]
        if program in ("python", "python3"):
            return plan.python
        if _uses_uv(stage):
            python = os.path.join(plan.source, self._env.get("UV_PROJECT_ENVIRONMENT", ".venv"), "bin", "python")
            if os.path.exists(python):
                return python
        path = self._env.get("PATH", os.defpath)
        if plan.python_on_path:
            path = f"{os.path.dirname(plan.python)}:{path}"
        found = os.path.join(plan.source, program) if "/" in program else shutil.which(program, path=path)
        prefix = Path(os.path.abspath(found or "/")).parent.parent
        if (prefix / "bin/python").exists() and any((prefix / it).exists() for it in ("pyvenv.cfg", "conda-meta")):
            if os.path.isabs(program):
                raise Unfit(f"{program} is a path on the hub. Set `python`, and write `{Path(program).name}` instead.")
            return str(prefix / "bin/python")
        on_path = shutil.which("python", path=path) or shutil.which("python3", path=path)
        return on_path if on_path and not plan.python_on_path else plan.python

    def _frozen(self, path: str) -> str | None:
        """Where a path of the project's is in the frozen source. What is only linked there is not in it."""
        plan = self._entry.plan
        for source in (plan.source, *plan.former_sources):
            if (real := Path(os.path.realpath(path))).is_relative_to(top := os.path.realpath(source)):
                place = real.relative_to(top)
                twins = [os.path.realpath(f"{self._src / place}{suffix}") for suffix in ("", ".py")]
                if any(os.path.exists(it) and Path(it).is_relative_to(self._src.resolve()) for it in twins):
                    return f"{FROZEN}/{place}"
        return None

    def _python_path(self) -> list[str]:
        entries = [] if "PYTHONPATH" in self._entry.secrets.job_env else self._env.get("PYTHONPATH", "").split(":")
        return [(self._frozen(it) or os.path.normpath(it)) if os.path.isabs(it) else it for it in entries if it]

    def wanted(self) -> Wanted:
        facts = self.facts
        submitted: dict[str, str] = {}
        with suppress(OSError, ValueError):
            submitted = json.loads(RunPaths(self._entry.dir).info.read_bytes()).get("packages") or {}
        folders = [*facts["added"], *map(os.path.dirname, facts["editable"].values())]
        editable = list(dict.fromkeys(filter(None, map(self._frozen, folders))))
        prefix, source = Path(facts["prefix"]), Path(self._entry.plan.source)
        link = str(prefix.relative_to(source)) if source in prefix.parents else None
        version = facts["machine"]["version"]
        return Wanted(version, facts["packages"], submitted, facts["torch"], self._python_path(), editable, link)

    def survey(self) -> tuple[Manifest, Shipment]:
        survey, plan = Survey(self.facts), self._entry.plan
        survey.add_installed()
        instead = {os.path.realpath(plan.source): str(self._src)} if plan.frozen else {}
        for path in [*self.facts["added"], *filter(os.path.isabs, self._python_path())]:
            if path not in self.facts["sites"] and not self._frozen(path):
                survey.add_code(path, instead=instead)
        for path in self.facts["editable"].values():
            if not self._frozen(path):
                survey.add_code(path, is_package=True, instead=instead)
        if any(map(_uses_uv, plan.stages.values())) and (uv := shutil.which("uv", path=self._env.get("PATH"))):
            survey.files.setdefault("bin/uv", file_at(uv))
        return survey.finish("jobs", [])


def _uses_uv(stage: Stage) -> bool:
    return " uv run " in f" {' '.join(stage.command or ())} "


class Environments:
    def __init__(self, entry_of: Callable[[str], RunEntry | None]) -> None:
        self._entry_of = entry_of
        self._lock = threading.RLock()
        self._seen: dict[tuple[str, ...], tuple[float, Any]] = {}

    def handlers(self) -> dict[str, Handler]:
        answers = {"environment": self._describe, "environment_manifest": self._list, "environment_parts": self._send}
        return {verb: self._refusing(answer) for verb, answer in answers.items()}

    def _refusing(self, answer: Callable[[Call, RunEntry], Any]) -> Handler:
        def handle(call: Call) -> Any:
            if not (entry := self._entry_of(call.args["run"])):
                raise Refused("the run is no longer open.")
            try:
                return answer(call, entry)
            except Unfit as error:
                raise Refused(str(error)) from None
            except (Changed, FileNotFoundError):
                with self._lock:
                    self._seen.clear()
                raise Refused(CHANGED) from None

        return handle

    def _recent(self, entry: RunEntry, what: str, look: Callable[[], Any], fresh_s: float = _FRESH_S) -> Any:
        key = (entry.id, entry.generation, what)
        with self._lock:
            if key not in self._seen or time.monotonic() - self._seen[key][0] > fresh_s:
                found = look()
                self._seen.pop(key, None)
                self._seen = dict(list(self._seen.items())[-_KEPT:]) | {key: (time.monotonic(), found)}
            return self._seen[key][1]

    def _run(self, entry: RunEntry) -> _Run:
        run: _Run = self._recent(entry, "facts", lambda: _Run(entry))
        return run

    def _survey(self, entry: RunEntry, args: Json, fresh_s: float) -> tuple[Manifest | None, Shipment]:
        def look() -> tuple[Manifest | None, Shipment]:
            if args["interpreter"]:
                return None, survey_interpreter(self._run(entry).facts if is_jobs else own_facts())
            return self._run(entry).survey() if is_jobs else survey_readers()

        is_jobs = args["kind"] == "jobs"
        found: tuple[Manifest | None, Shipment] = self._recent(entry, f"{is_jobs} {args['interpreter']}", look, fresh_s)
        return found

    def _describe(self, call: Call, entry: RunEntry) -> Any:
        return to_plain(self._run(entry).wanted())

    def _list(self, call: Call, entry: RunEntry) -> Any:
        manifest, shipment = self._survey(entry, call.args, _FRESH_S)
        return manifest or shipment.parts

    def _send(self, call: Call, entry: RunEntry) -> None:
        self._survey(entry, call.args, float("inf"))[1].send(call.args["keys"], call.reply)
