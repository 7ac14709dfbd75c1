"""From a W&B sweep file to a submission, with the command lines that W&B's agent would run."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from labq.errors import BadInput
from labq.model import wandb_agent
from labq.model.commands import escape
from labq.model.search import Pruning, Search
from labq.model.spec import MAIN_STAGE, Goal, Job, Metric, Plan, Stage, Template
from labq.model.sweep import Sweep
from labq.model.values import Value
from producers.config import Document, Node, validate
from producers.config.document import Key, clip, nearest
from producers.config.messages import Section, without_anchor_holders
from producers.config.schema import Common
from producers.planning.files import check_stage
from producers.planning.interpreter import choose_python
from producers.planning.points import check_count, check_distinct
from producers.planning.project import Project, run_name
from producers.planning.search import check_optuna, first_jobs, rungs_from
from producers.planning.stages import as_metric
from producers.planning.wandb.parameters import grid_values, read_parameters, with_old_booleans
from producers.planning.wandb.schema import GoalKeys, HyperbandKeys, SweepFile
from producers.submission import Submission
from results.search.sampling import RANDOM_START

_DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_OWN_MACROS = ("${env}", "${interpreter}", "${program}")
_VARIABLE = re.compile(r"\$(\$\{)|\$\{(?:envvar:)?(\w+)\}")
_METHODS = {"grid": "grid", "random": "random", "bayes": "tpe"}


def is_wandb(document: Document) -> bool:
    return {"method", "parameters"} <= set(document.names())


def plan_wandb(document: Document, *, check_files: bool) -> Submission:
    return _Translation(with_old_booleans(document), check_files).submission()


class _Translation:
    def __init__(self, document: Document, check_files: bool) -> None:
        self.document, self.notes = document, list[str]()
        self.file = validate(self._own_part(), SweepFile)
        self.project = self._common_part(check_files)
        self.project.notes += self.notes
        self.parameters = list(read_parameters(self.project))
        self.seeds = [Value.of(seed) for seed in self.file.seeds]
        self.swept = [each for each in self.parameters if each.distribution != "constant"]

    def submission(self) -> Submission:
        project, metric = self.project, self.file.metric
        plan = replace(
            project.plan({MAIN_STAGE: self._stage()}),
            params={each.name: each.dimension.values[0] for each in self.parameters if each not in self.swept},
            goal=Goal(metric.name, metric.goal == "maximize") if metric else None,
            search=self._search(),
        )
        check_optuna(project, plan.search, ["early_terminate" if self.file.method == "grid" else "method"])
        jobs = first_jobs(project, plan, ["run_cap"]) if plan.search and plan.search.space else self._grid(plan)
        if project.check_files and not project.faults:
            try:
                check_stage(project, plan, jobs, [])
            except BadInput as error:
                project.faults.append(str(error))
        names = {"WANDB_PROJECT": self.file.project, "WANDB_ENTITY": self.file.entity}
        env = {"WANDB_MODE": "offline", **{name: text for name, text in names.items() if text}, "LABQ_WANDB": "1"}
        made = project.submission(plan, jobs)
        return replace(made, env=env | made.env)

    def _own_part(self) -> Document:
        """W&B's keys, less those that mean nothing here."""
        root = without_anchor_holders(self.document, SweepFile).root
        sections: list[tuple[Key, type[Section]]] = [
            ([], SweepFile),
            (["metric"], GoalKeys),
            (["early_terminate"], HyperbandKeys),
        ]
        for key, schema in sections:
            for name in Document(root).names(*key):
                if name not in schema.known_keys():
                    root = root.put([*key, name], None)
                    if key or name not in ("parameters", *Common.known_keys()):
                        near = nearest(name, [*schema.known_keys(), *([] if key else Common.known_keys())], 0.8)
                        advice = f" Did you mean `{near}`?" if near else ""
                        self.notes.append(self.document.note([*key, name], f"labq does not honour this key.{advice}"))
        return replace(self.document, root=root)

    def _common_part(self, check_files: bool) -> Project:
        root = self.document.root
        if (title := root.child("name")) and title.value().data is not None:  # W&B's may be any text
            root = root.put(["name"], Node.of(run_name(str(title.value()))))
        own_keys = (*SweepFile.known_keys(), "parameters")
        project = Project.of_translated(self.document, root, own_keys, check_files=check_files)
        if (track := project.config.track) and track.wandb is not None:
            raise self.document.error(["track"], "a sweep file's script has a W&B run of its own. Remove `wandb` here.")
        return project

    def _stage(self) -> Stage:
        metrics = [as_metric(name, keys) for name, keys in self.file.metrics.items()]
        if (goal := self.file.metric) and goal.name not in self.file.metrics:
            metrics.insert(0, Metric(goal.name))
        names = [each.name for each in self.parameters] + (["seed"] if self.seeds else [])
        self.project.cut_env(names)
        return Stage(
            command=self._command(),
            args_style=wandb_agent.STYLE,
            template=self._template(),
            metrics=metrics,
            resources=self.project.resources(),
            env=self.project.env_using(names),
        )

    def _command(self) -> list[str]:
        words = [self._fill(index, word) for index, word in enumerate(self.file.command or _DEFAULT_COMMAND)]
        if self.file.command:  # stored with its variables filled in, so that a resume does not need them
            macros = (*_OWN_MACROS, *wandb_agent.MACROS)
            self.project.store(["command"], [w if w in macros else w.replace("${", "$${") for w in words])
        if "${program}" in words and not self.file.program:
            self.project.fault(["program"], "there is no script to run. Name it, as in --set program=train.py.")
        # `env` does nothing unless it has variables or options to apply.
        if words[0] == "${env}" and words[1:] and "=" not in words[1] and not words[1].startswith("-"):
            del words[0]
        if words[0] in wandb_agent.MACROS:
            raise self.document.error(["command"], "this begins with arguments. Put ${interpreter} ${program} first.")
        run = words[words.index("${interpreter}") :] if "${interpreter}" in words else words
        spelt = {"${interpreter}": "python", "${program}": self.file.program or ""}
        choose_python(self.project, [[spelt.get(word, word) for word in run]])
        meanings = ("/usr/bin/env", self.project.python, self.file.program or "PROGRAM")
        own = dict(zip(_OWN_MACROS, meanings, strict=True))
        return ["python" if (i, w) == (0, "${interpreter}") else escape(own.get(w, w)) for i, w in enumerate(words)]

    def _fill(self, index: int, word: str) -> str:
        """Put in environment variables."""

        def fill(match: re.Match[str]) -> str:
            literal, name = match.groups()
            if literal:
                return literal
            if match[0] not in (*_OWN_MACROS, *wandb_agent.MACROS):
                if name not in os.environ:
                    self.project.fault(
                        ["command", index], f"the environment variable {clip(name)} is not set. Export it."
                    )
                return os.environ.get(name, match[0])
            if match[0] != word:
                self.project.note(["command", index], f"{match[0]} is filled in only where it is an item of its own.")
            return match[0]

        return _VARIABLE.sub(fill, word)

    def _template(self) -> Template:
        """The file that `wandb.init` takes a sweep's point from."""
        paths: dict[str, list[str]] = {"seed": ["seed"]} if self.seeds else {}
        check_distinct(self.document, ["seeds"], self.seeds)
        for each in self.parameters:
            if each.name in paths or (self.seeds and each.path[0] == "seed"):
                what = "`seeds` gives" if each.path[0] == "seed" else "another parameter has"
                raise self.document.error(each.key, f"{what} the name `{clip(each.name)}` too. Keep one.")
            paths[each.name] = each.path
        tree = wandb_agent.nested(paths, {name: name for name in paths})
        # A NUL is in no name, so it can mark where the text is cut.
        lines = (f"{json.dumps(name, ensure_ascii=False)}: {{value: {_flow(item)}}}\n" for name, item in tree.items())
        return Template(".yaml", f"wandb_version: 1\n{''.join(lines)}".split("\0"), paths)

    def _search(self) -> Search:
        file, method = self.file, _METHODS[self.file.method] if self.swept else "grid"
        for key, is_used in (("method", file.method == "bayes"), ("early_terminate", file.early_terminate)):
            if is_used and not file.metric:
                raise self.document.error([key], "this needs a goal. Add `metric: {name: loss, goal: minimize}`.")
        search = Search(method, prune=self._pruning(), target=file.metric.target if file.metric else None)
        if method == "grid":
            return search
        if not file.run_cap:
            self.project.fault(
                ["run_cap"], "without a cap this search would never end. Add one, as in --set run_cap=50."
            )
        return replace(
            search,
            points=file.run_cap or RANDOM_START,
            seed=file.search.seed if file.search else 0,
            space={each.name: each.dimension for each in self.swept},
            seeds=self.seeds,
        )

    def _pruning(self) -> Pruning | None:
        keys, goal, key = self.file.early_terminate, self.file.metric, ["early_terminate"]
        if not keys or not goal:
            return None
        if not 1 < keys.eta <= 1000:
            raise self.document.error([*key, "eta"], "give a number above 1 and up to 1000, such as 3.")
        if keys.max_iter and keys.s:
            bands = (int(round(keys.max_iter / keys.eta**power, 9)) for power in range(1, keys.s + 1))
            if not (rungs := sorted(set(bands) - {0})):
                raise self.document.error([*key, "max_iter"], "this leaves no step to prune at. Make it `eta` or more.")
        elif keys.min_iter:
            rungs = rungs_from(keys.min_iter, keys.eta)
        else:
            raise self.document.error(key, "give `min_iter`, or `max_iter` with `s`.")
        if (factor := max(2, round(keys.eta))) != keys.eta:
            self.project.note([*key, "eta"], f"the steps follow this, but at each the best 1/{factor} go on.")
        return Pruning(MAIN_STAGE, goal.name, goal.goal == "maximize", rungs, factor, counts_reports=True)

    def _grid(self, plan: Plan) -> list[Job]:
        columns = [grid_values(self.document, each) for each in self.swept]
        count = min(math.prod(map(len, columns)), self.file.run_cap or math.inf)
        check_count(self.document, ["parameters"], int(count) * (len(self.seeds) or 1))
        sweep, names = Sweep(plan, {}, self.seeds), [each.name for each in self.swept]
        rows = itertools.islice(itertools.product(*columns), int(count))
        return [job for row in rows for job in sweep.jobs(dict(zip(names, row, strict=True)))]


def _flow(item: str | Mapping[str, Any]) -> str:
    if isinstance(item, str):
        return f"\0{item}\0"
    entries = (f"{json.dumps(name, ensure_ascii=False)}: {_flow(each)}" for name, each in item.items())
    return "{" + ", ".join(entries) + "}"
