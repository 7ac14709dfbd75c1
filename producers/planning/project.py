"""The keys that all configs share, resolved: paths, policy, mail, and the config as the run directory keeps it."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from labq.model.spec import Job, Mail, Plan, Policy, Resources, Stage
from producers.config import fields
from producers.config.document import Document, Key, Node, clip
from producers.config.messages import validate, without_anchor_holders
from producers.config.schema import MAX_RUN_NAME, Common, ResourceKeys
from producers.planning.variables import SECRET_NAME, cut_variable
from producers.submission import SnapshotOptions, Submission
from results.yaml_writer import write_yaml


def run_name(text: str) -> str:
    """A valid name for a run, from a file's or a function's."""
    return re.sub(r"[^\w.-]+", "-", text)[:MAX_RUN_NAME].strip("-.") or "run"


class Project:
    """A config's common keys, and what planning gathers on the way to a `Submission`."""

    def __init__(self, document: Document, config: Common, *, check_files: bool) -> None:
        self.document, self.config, self.check_files = document, config, check_files
        self.notes: list[str] = []
        self.faults: list[str] = []
        self._resolved = without_anchor_holders(document, type(config)).root
        self.config_dir = document.path.parent if document.path else Path.cwd()
        self.name = config.name or run_name(document.path.stem if document.path else "run")
        self.source = Path(os.path.realpath(self.config_dir / config.source if config.source else "."))
        self.output = Path(os.path.abspath(config.output))
        if check_files and not os.path.isdir(self.source):
            raise document.error(["source"], f"{self.source} is not a folder. Give one, relative to the config.")
        if os.path.isfile(self.output):
            raise document.error(["output"], f"{self.output} is a file. Give a folder for the run directories.")
        self.python, self._is_python_chosen = self._find_python(), config.python is not None
        self.cut_env(())
        self.extra = self._find_extras()
        self.store(["name"], self.name)
        for key, path in (("output", self.output), ("source", self.source), ("python", self.python)):
            self.store([key], fields.unexpand(path))

    @classmethod
    def of_translated(cls, document: Document, common: Node, own_keys: Iterable[str], *, check_files: bool) -> Project:
        """For a config in another tool's format. labq's keys are read from `common`; `own_keys` are the tool's."""
        part = replace(document, root=common.only(Common.known_keys()))
        project = cls(part, validate(part, Common), check_files=check_files)
        project.document = document  # so that a message about any key has its line
        for name in own_keys:  # the run's config.yaml stays in the tool's format
            if node := document.find([name]):
                project.store([name], node.value())
        return project

    def store(self, key: Key, data: Any) -> None:
        """Set a key in the run's config.yaml."""
        self._resolved = self._resolved.put(key, Node.of(data))

    def use_python(self, python: str) -> None:
        self.python, self._is_python_chosen = python, True
        self.store(["python"], fields.unexpand(python))

    @property
    def python_on_path(self) -> bool:
        """labq's own Python is put on no job's PATH unless it is on the submitter's: scripts may rely on another."""
        found = shutil.which("python", path=self.environ().get("PATH"))
        return self._is_python_chosen or os.path.dirname(found or "") == os.path.dirname(self.python)

    def environ(self) -> dict[str, str]:
        """What all jobs would get on this host."""
        return os.environ | self.env

    def cut_env(self, names: Collection[str]) -> None:
        """Divide `env` into `env` and `job_env`, whose entries hold {out}, {source} or one of these placeholders."""
        known = {"out", "source", *names}
        cut = {
            name: cut_variable(self.written_env(name), known) if value and not SECRET_NAME.fullmatch(name) else [value]
            for name, value in self.config.env.items()
        }
        self.env = {name: parts[0] for name, parts in cut.items() if len(parts) == 1}
        self.job_env = {name: parts for name, parts in cut.items() if len(parts) > 1}

    def written_env(self, name: str) -> str:
        node = self.document.find(["env", name])
        return str(node.value()) if node else ""

    def env_using(self, values: Collection[str]) -> dict[str, str]:
        """The entries that hold any of these placeholders, as they are written."""
        return {name: self.written_env(name) for name, parts in self.job_env.items() if set(parts[1::2]) & set(values)}

    def note(self, key: Key, message: str) -> None:
        self.notes.append(self.document.note(key, message))

    def fault(self, key: Key, message: str) -> None:
        """Bad input that stops a submit, while a dry run only notes it."""
        self.faults.append(self.document.note(key, message))

    def find(self, key: Key, spelt: str) -> Path:
        """A file that the producer itself needs: from `source`, or else beside the config."""
        candidates = list(dict.fromkeys(Path(os.path.abspath(base / spelt)) for base in (self.source, self.config_dir)))
        found = next(filter(os.path.exists, candidates), None)
        if found is None and self.check_files:
            raise self.document.error(key, f"there is no {' or '.join(map(str, candidates))}. Check the path.")
        return found or candidates[0]

    def resources(self, own: ResourceKeys | None = None, key: Key = ()) -> Resources:
        """The config's resources, with those that a stage at `key` sets itself."""
        given = self.config.resources.model_dump() | (own.model_dump(exclude_none=True) if own else {})
        resources = Resources(**given)
        if resources.gpus == 0:
            return Resources(gpus=0, cpus=resources.cpus, memory=resources.memory)
        if resources.gpu_ids:
            resources = replace(resources, gpu_ids=list(dict.fromkeys(resources.gpu_ids)))
        if resources.gpu_ids and (resources.gpus or 1) > len(resources.gpu_ids):
            message = f"a job needs {resources.gpus} GPUs, and `gpu_ids` allows {len(resources.gpu_ids)}. List more."
            raise self.document.error([*key, "resources"], message)
        return resources

    def plan(self, stages: dict[str, Stage]) -> Plan:
        """A plan with what the common keys say. The caller adds the rest."""
        config = self.config
        policy = Policy(
            queue=config.queue,
            priority=config.priority,
            timeout_s=config.timeout,
            quiet_timeout_s=config.quiet_timeout,
            grace_s=config.grace,
            retries=config.retries,
            max_lost=config.max_lost,
            max_parallel=config.max_parallel,
            hosts=config.hosts,
            host_timeout_s=config.host_timeout,
            leave=config.leave,
            fail_fast=config.fail_fast,
            warm=config.warm == "auto",
        )
        if config.workdir == "own" and not config.snapshot.enabled:
            message = "a job's own directory is a copy of the frozen source. Remove this, or `snapshot: false`."
            raise self.document.error(["workdir"], message)
        return Plan(
            self.name,
            str(self.source),
            self.python,
            stages,
            frozen=config.snapshot.enabled,
            own_workdir=config.workdir == "own",
            shared=self._shared(),
            policy=policy,
            note=config.note,
            tags=config.tags and list(dict.fromkeys(config.tags)),
            track=config.track.planned() if config.track else None,
        )

    def _shared(self) -> list[str]:
        """What the project has under a name decides whether that is a folder. One inside another adds nothing."""
        places = set()
        for place in self.config.shared:
            path = self.source / (bare := place.rstrip("/"))
            places.add(f"{bare}/" if os.path.isdir(path) else bare if os.path.exists(path) else place)
        return sorted(
            place for place in places if not any(place.startswith(f"{o.rstrip('/')}/") for o in places - {place})
        )

    def submission(self, plan: Plan, jobs: list[Job]) -> Submission:
        document, config = self.document, self.config
        mail = Mail(**config.mail.model_dump()) if config.mail else None
        if mail and mail.username and not mail.password:
            self.note(["mail", "username"], "there is no password to log in with. Add --set 'mail.password=${VAR}'.")
        public = self._resolved
        for key in literal_secrets(public):
            # A variable that went missing would change what jobs do, so a resume has to ask for it.
            public = public.put(key, Node.of(f"${{{key[1]}}}") if key[0] == "env" else None)
        is_secret = document.as_saved and literal_secrets(document.as_saved)
        secret_files = [document.path, document.path.resolve()] if document.path and is_secret else []
        try:
            slurm = config.slurm.batch(config.queue, config.grace, self.source) if config.slurm else None
        except ValueError as error:
            raise document.error(["slurm", "time"], str(error)) from None
        if slurm and (has := int(slurm.gpus.rpartition(":")[2])):  # 0 may mean that `options` asks for them
            asked = [stage.resources for stage in plan.stages.values()]
            if (needs := max((each.ranks or 1) if each.gpus is None else each.gpus for each in asked)) > has:
                raise document.error(["slurm"], f"a job needs {needs} GPUs, and a worker gets {has}. Set `slurm.gpus`.")
        return Submission(
            plan=replace(plan, python=self.python, python_on_path=self.python_on_path),
            jobs=jobs,
            output=self.output,
            config_text=write_yaml(public.plain()),
            config_path=document.path,
            snapshot=SnapshotOptions(config.snapshot.ignore, self.extra, list(dict.fromkeys(secret_files))),
            env=self.env,
            job_env=self.job_env,
            reuse=config.reuse,
            mail=mail,
            slurm=slurm,
            notes=list(dict.fromkeys(self.notes)),
            faults=self.faults,
        )

    def _find_python(self) -> str:
        # Links stay unresolved: a virtual environment's python is one.
        spelt = self.config.python
        if spelt is None:
            return sys.executable
        found = shutil.which(str(self.find(["python"], spelt)) if "/" in spelt else spelt)
        if found is None and self.check_files:
            message = f"`{clip(spelt)}` is not a program. Give an interpreter's path, such as /opt/env/bin/python."
            raise self.document.error(["python"], message)
        return os.path.abspath(found) if found else spelt

    def _find_extras(self) -> dict[Path, str]:
        extra: dict[Path, str] = {}
        for original, place in self.config.snapshot.extra.items():
            key = ["snapshot", "extra", original]
            try:
                path = self.find(key, fields.path(original))
            except ValueError as error:
                raise self.document.error(key, str(error)) from None
            if place in extra.values() or path in extra:
                raise self.document.error(key, "another entry has the same original or the same place. Keep one.")
            extra[path] = place
        if extra:
            self.store(["snapshot", "extra"], {fields.unexpand(path): place for path, place in extra.items()})
        return extra


def literal_secrets(root: Node) -> list[tuple[str, str]]:
    """The keys whose values are secrets written out, and not just a `${VAR}`."""
    document = Document(root)
    keys = [
        ("mail", "password"),
        *(("env", name) for name in document.names("env") if SECRET_NAME.fullmatch(name)),
    ]
    written = {key: node.value() for key in keys if (node := document.find(key))}
    return [key for key, value in written.items() if value.data is not None and re.sub(r"^\$\{\w+\}$", "", str(value))]
