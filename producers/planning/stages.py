"""A grid's stages: their order, datasets, placeholders and templates, and the metrics that the goal may name."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from labq.model.commands import ARGS, placeholders, starts_own_ranks
from labq.model.spec import MAIN_STAGE, Checkpoint, Goal, Metric, Resources, Stage, Template
from labq.model.sweep import fingerprint
from labq.model.values import Value
from producers.config.document import Key, clip, nearest, suggest
from producers.config.fields import unexpand
from producers.config.frameworks import Framework, framework_in
from producers.config.groups import DdpKeys
from producers.config.metrics import MetricKeys
from producers.config.reader import read_text
from producers.config.schema import Grid, StageKeys, WorkKeys
from producers.config.search import PruneKeys
from producers.planning.project import Project
from producers.planning.shell import find_script
from producers.planning.template import cut_template

_MISSING = {
    "seed": "Add `seeds`, as in `seeds: [1, 2, 3]`.",
    "dataset": "Add `datasets`.",
    "checkpoint": "It belongs in `checkpoint.args`, which is added only when there is one.",
    "config": "Add `template`, the file that it is a copy of.",
}


class Stages:
    """`planned` has each stage after the one that it waits for, and `datasets` what each runs on."""

    def __init__(self, project: Project, config: Grid, *, is_training: bool) -> None:
        self._is_training = is_training
        self._project, self._config, self._error = project, config, project.document.error
        self._parameters = list(dict.fromkeys(name for names in config.parameters().values() for name in names))
        self._optional = config.optional_parameters()
        self._written = self._read()
        project.cut_env(self._known_anywhere())
        for variable, parts in project.job_env.items():
            self._check_all_have(parts[1::2], ["env", variable])
        self._used: dict[str, set[str]] = {}
        self._datasets_from: dict[str, Key] = {}
        self.planned: dict[str, Stage] = {}
        self.datasets: dict[str, list[Value]] = {}
        for name in self._written:
            for stage in self._lineage(name):
                if stage not in self.planned:
                    self._plan(stage)
        self._check_use()

    def key(self, name: str) -> Key:
        """Where in the config a stage is written."""
        return ["stages", name] if self._config.stages else []

    def _read(self) -> dict[str, StageKeys]:
        config = self._config
        if not config.stages:
            work = {name: getattr(config, name) for name in WorkKeys.model_fields}
            return {MAIN_STAGE: StageKeys.model_construct(**work)}
        for name in ("command", "function", "trainer", "metrics", "checkpoint"):
            if getattr(config, name):
                raise self._error([name], f"with `stages`, each stage has its own `{name}`. Move it into one.")
        return config.stages

    def _known_anywhere(self) -> list[str]:
        """The placeholders that `env` may use, besides {out} and {source}: it is one for all stages."""
        config, stages = self._config, self._written.values()
        is_given = {
            "seed": config.seeds,
            "dataset": config.datasets or any(stage.datasets for stage in stages),
            "config": config.template or any(stage.template for stage in stages),
        }
        earlier = (f"{stage.after}.out" for stage in stages if stage.after)
        return [*self._parameters, *earlier, *(name for name, given in is_given.items() if given)]

    def _lineage(self, name: str) -> list[str]:
        """A stage's earliest ancestor first, and the stage itself last."""
        chain = [name]
        while (after := self._written[chain[-1]].after) is not None:
            key = [*self.key(chain[-1]), "after"]
            if after not in self._written:
                raise self._error(key, f"there is no stage `{clip(after)}`. {suggest(after, self._written)}")
            if after in chain:
                raise self._error(key, f"the stages wait in a cycle ({' -> '.join([*chain, after])}). Break it.")
            chain.append(after)
        return chain[::-1]

    def _plan(self, name: str) -> None:
        written, key = self._written[name], self.key(name)
        given = [each for each in ("command", "function", "trainer") if getattr(written, each)]
        if len(given) > 1:
            raise self._error([*key, given[1]], f"give `{given[0]}` or `{given[1]}`, not both.")
        if not given:
            raise self._error(
                key, f"there is nothing to run. Add `command`{'' if key else ', `stages`'} or `function`."
            )
        self.datasets[name] = self._choose_datasets(name)
        values = list(self._parameters)
        if self._config.seeds:
            values.append("seed")
        if self.datasets[name]:
            values.append("dataset")
        named = self._check_placeholders(name, values, written.command or [], [*key, "command"])
        valid = set(self._valid(name, values))
        named.update(*(parts[1::2] for parts in self._project.job_env.values() if valid.issuperset(parts[1::2])))
        scripts = (self._project.source / word for word in _scripts(written.command or []))
        self._used[name] = set(values) | named if not written.command or "args" in named else named
        self.planned[name] = Stage(
            name=name,
            command=written.command,
            function=written.function or written.trainer,
            args_style=written.args_style or self._config.args_style or "space",
            template=self._template(name, values) if "config" in named else None,
            after=written.after,
            metrics=[as_metric(metric, keys) for metric, keys in written.metrics.items()],
            resources=self._resources(name),
            backend=(written.ddp or self._config.ddp or DdpKeys()).backend,
            is_trainer=bool(written.trainer),
            checkpoint=self._checkpoint(name, values),
            uses_hydra=Framework.HYDRA in map(framework_in, scripts),
            env=self._project.env_using([*values, "config"]),
        )

    def _checkpoint(self, name: str, values: list[str]) -> Checkpoint | None:
        written, key = self._written[name], [*self.key(name), "checkpoint", "args"]
        if not written.checkpoint:
            return None
        arguments, command = written.checkpoint.args or [], written.command or []
        if arguments and not command:
            raise self._error(key, "only a `command` takes arguments. Remove them: a function finds `file` itself.")
        self._check_placeholders(name, [*values, "checkpoint"], arguments, key)
        if arguments and (found := find_script(command)) and not re.search(r"\$\{?@", command[found[1]]):
            advice = """Write the command as `bash -c 'python train.py "$@"' bash`."""
            raise self._error(key, f"these would go to the shell, and not to the script. {advice}")
        has_out = any("{out}" in word for word in (*command, *self._config.env.values()))
        if command and self._config.workdir != "own" and not has_out:
            message = "this is looked for under {out}, which the command is not given. Add `workdir: own`."
            self._project.note([*key[:-1], "file"], message)
        return Checkpoint(written.checkpoint.file, arguments)

    def _resources(self, name: str) -> Resources:
        written, key = self._written[name], self.key(name)
        resources, ddp = self._project.resources(written.resources, key), written.ddp or self._config.ddp
        starts_ranks = starts_own_ranks(written.command or ())
        if ddp is None:  # `labq train` makes a group of one rank, as a script for torchrun needs RANK and the rest
            is_single = not starts_ranks and (not written.command or (resources.gpus or 1) == 1)
            return replace(resources, ranks=1) if self._is_training and is_single else resources
        if not ddp.enabled:
            return resources
        key = [*(key if written.ddp else []), "ddp"]
        if starts_ranks:
            raise self._error(key, "the command starts ranks itself. Run the script directly, or use `resources.gpus`.")
        try:
            return ddp.booking(resources)
        except ValueError as error:
            raise self._error(key, str(error)) from None

    def _choose_datasets(self, name: str) -> list[Value]:
        own, after = self._written[name].datasets, self._written[name].after
        source: Key
        if own is not None:
            datasets, source = own, [*self.key(name), "datasets"]
        elif self._config.datasets or after is None:
            datasets, source = self._config.datasets, ["datasets"]
        else:
            datasets, source = self.datasets[after], self._datasets_from[after]
        self._datasets_from[name] = source
        if after is not None and len(self.datasets[after]) > 1 and datasets is not self.datasets[after]:
            served = set(map(fingerprint, self.datasets[after]))
            strays = [f"`{clip(dataset)}`" for dataset in datasets if fingerprint(dataset) not in served]
            if strays or not datasets:
                raise self._error(
                    source,
                    f"`{name}` has no `{after}` job to follow for {strays[0] if strays else 'a job with no dataset'}. "
                    f"Use datasets that `{after}` has, or give `{after}` a single one that serves all.",
                )
        return datasets

    def _valid(self, name: str, values: list[str]) -> list[str]:
        valid = [*values, "out", "source", "args", *(f"{stage}.out" for stage in self._lineage(name)[:-1])]
        return [*valid, "config"] if self._written[name].template or self._config.template else valid

    def _check_placeholders(self, name: str, values: list[str], arguments: list[str], key: Key) -> set[str]:
        valid = self._valid(name, values)
        named: set[str] = set()
        for index, argument in enumerate(arguments):
            for found in placeholders(argument):
                if found not in valid:
                    raise self._error(key, f"unknown placeholder {{{clip(found)}}}. {self._advice(found, valid)}")
                if found == "args" and (argument != ARGS or index == 0):
                    raise self._error(key, "{args} becomes several arguments. Let it stand alone, after the program.")
                named.add(found)
        self._check_all_have(sorted(named), key)
        return named

    def _check_all_have(self, names: Iterable[str], key: Key) -> None:
        """Refuse a placeholder for a parameter that one of the grids lacks."""
        if name := next((name for name in names if name in self._optional), None):
            raise self._error(
                key,
                f"grid[{self._optional[name]}] has no `{clip(name)}` to fill {{{clip(name)}}} with. Give it a value "
                "there, or use {args} in the command, which passes each point the parameters that it has.",
            )

    def _advice(self, found: str, valid: list[str]) -> str:
        stage = found.removesuffix(".out")
        if found != stage and stage in self._written:
            return f"Only a stage that comes `after: {stage}` can use it; a stage's own is {{out}}."
        literal = f"For literal braces, write {{{{{clip(found)}}}}}."
        return _MISSING.get(found) or f"{suggest(found, valid, '{{{}}}')} {literal}"

    def _template(self, name: str, values: list[str]) -> Template:
        project, own = self._project, self._written[name].template
        keys = own or self._config.template
        assert keys is not None
        key = [*(self.key(name) if own else []), "template"]
        path = project.find(key, keys.file) if keys.text is None else project.source / keys.file
        text = read_text(path, str(path)) if keys.text is None else keys.text
        project.store(key, {"file": unexpand(path), "text": text})
        # What a command line carries is not added to the file, whose reader may refuse keys that it does not know.
        arguments = (argument for stage in self._written.values() for argument in stage.command or ())
        carried = {found for argument in arguments for found in placeholders(argument)}
        carried.update(*(parts[1::2] for parts in project.job_env.values()))
        required = [] if "args" in self._used[name] else [item for item in self._parameters if item not in carried]
        cut = cut_template(text, path.suffix, str(path), values, required, self._optional)
        for parameter, siblings in cut.added.items():
            near = nearest(parameter, siblings, cutoff=0.8)
            advice = f" Did you mean `{clip(near)}`?" if near else ""
            project.note(key, f"{path.name} has no `{clip(parameter)}`, so it is added.{advice}")
        self._used[name].update(cut.names)
        return cut.template

    def _check_use(self) -> None:
        config, used = self._config, set().union(*self._used.values())
        for name, written in self._written.items():
            if written.template and "config" not in self._used[name]:
                raise self._error([*self.key(name), "template"], "nothing uses it. Put {config} in the command.")
        if config.template and "config" not in used:
            raise self._error(["template"], "nothing uses it. Put {config} in a command.")
        for section, names in config.parameters().items():
            for name in names:
                if name not in used and section != ("params",):
                    raise self._error([*section, name], _unused(name))
        for name in config.params:
            if name not in used:
                self._project.note(["params", name], "no command uses this parameter.")
        if config.seeds and "seed" not in used:
            raise self._error(["seeds"], _unused("seed"))
        if config.datasets and ["datasets"] not in self._datasets_from.values():
            raise self._error(["datasets"], "nothing uses these, as every stage has its own. Remove them.")
        for name, source in self._datasets_from.items():
            sharing = [stage for stage, other in self._datasets_from.items() if other == source]
            if not self.datasets[name] or any("dataset" in self._used[stage] for stage in sharing):
                continue
            # A stage's own list also has a use if it only labels one job, or picks the jobs to follow.
            after = self._written[sharing[0]].after
            has_use = len(self.datasets[name]) == 1 or (after is not None and len(self.datasets[after]) > 1)
            if source == ["datasets"] or not has_use:
                raise self._error(source, _unused("dataset"))

    def harmonic(self) -> dict[str, list[str]]:
        means = {}
        for name, members in self._config.harmonic.items():
            key = ["harmonic", name]
            if len(members) < 2:
                raise self._error(key, "a harmonic mean needs two metrics or more, as in `H: [base, new]`.")
            if any(metric.name == name for stage in self.planned.values() for metric in stage.metrics):
                raise self._error(key, "a metric has this name already. Choose another.")
            means[name] = [self._column(key, member, ()) for member in members]
        return means

    def goal(self, own: PruneKeys | None = None, at: Key = ()) -> Goal | None:
        """The config's, or that of the section at `at`."""
        config = own or self._config
        if config.maximize is not None and config.minimize is not None:
            raise self._error([*at, "minimize"], "give `maximize` or `minimize`, not both.")
        for key, name in (("maximize", config.maximize), ("minimize", config.minimize)):
            if name is not None:
                return Goal(self._column([*at, key], name, self._config.harmonic), maximize=key == "maximize")
        return None

    def _column(self, key: Key, name: str, derived: Iterable[str]) -> str:
        """What the tables call the metric that `name` refers to."""
        declared = [(stage.name, metric.name) for stage in self.planned.values() for metric in stage.metrics]
        counts = Counter(metric for _, metric in declared)
        columns = {
            f"{stage}.{metric}": metric if counts[metric] == 1 else f"{stage}.{metric}" for stage, metric in declared
        }
        if counts[name] > 1:
            options = " or ".join(f"`{stage}.{metric}`" for stage, metric in declared if metric == name)
            raise self._error(key, f"several stages give `{clip(name)}`. Write {options}.")
        valid = [*columns.values(), *derived]
        # A function may return any name, and a command with no `metrics` may log any. That is not to be expected of
        # a bare command beside stages that do declare theirs.
        is_open = not declared or any(stage.function for stage in self.planned.values())
        if name not in valid and name not in columns and not is_open:
            raise self._error(
                key,
                f"`{clip(name)}` is not among the metrics. {suggest(name, valid)} "
                "A number from labq.log is declared in `metrics` by its name alone.",
            )
        return name if name in valid else columns.get(name, name)


def _scripts(command: list[str]) -> list[str]:
    """The files that it may run."""
    modules = (word for before, word in itertools.pairwise(command) if before == "-m")
    return [*(word for word in command if word.endswith(".py")), *(f"{name.replace('.', '/')}.py" for name in modules)]


def _unused(name: str) -> str:
    return f"nothing uses this, so jobs would repeat each other. Put {{{clip(name)}}} or {{args}} in the command."


def as_metric(name: str, keys: MetricKeys) -> Metric:
    is_keyed = keys.file is not None and keys.text is None and keys.regex is None and keys.tensorboard is None
    return Metric(name, **{**dict(keys), "key": name if is_keyed and keys.key is None else keys.key})
