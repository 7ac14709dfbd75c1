"""The keys of a config: `Common` for every kind, and `Grid` for a sweep. docs/reference/config.md describes them."""

from __future__ import annotations

import os
import re
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, field_validator, model_validator

from labq.model.spec import AUTO, Tracking
from labq.model.values import Value
from producers.config import fields
from producers.config.document import clip
from producers.config.fields import (
    AnyValue,
    Bytes,
    Expanded,
    Flag,
    OneOrMore,
    PathText,
    QueueName,
    Seconds,
    SomeValues,
    Text,
    Values,
    choice,
    inside,
    matching,
    nonzero,
    whole,
)
from producers.config.groups import DdpKeys
from producers.config.messages import BadKey, Section
from producers.config.metrics import Metrics
from producers.config.search import SearchKeys
from producers.config.slurm import SlurmKeys
from producers.config.splitting import read_arguments, read_command

MAX_RUN_NAME = 60


def dotted_path(expected: str) -> PlainValidator:
    """`package.module.name`, which may also be written `package/module.py:name`."""

    def read(raw: Any) -> str:
        module, colon, name = fields.text(raw).strip().rpartition(":")
        dotted = f"{module.removesuffix('.py').removeprefix('./').replace('/', '.')}.{name}" if colon else name
        if "." not in dotted or not all(part.replace("-", "_").isidentifier() for part in dotted.split(".")):
            raise ValueError(f"expected {expected}, got {fields.describe(raw)}.")
        return dotted

    return PlainValidator(read)


def _some_hosts(names: list[str]) -> list[str]:
    if not names:
        raise ValueError("no job could run. Name a host, or `local` for this one; or leave this key out for all.")
    return list(dict.fromkeys(names))


def _shared_path(spelt: str) -> str:
    """A name without a suffix is taken for a folder's, and ends in a slash."""
    path = PurePosixPath(spelt)
    if path.is_absolute() or ".." in path.parts or not path.parts or "*" in spelt:
        raise ValueError(f"expected a file or folder inside the project, such as `data`, got `{clip(spelt)}`.")
    return f"{path}/" if spelt.endswith("/") or not path.suffix else str(path)


def _env_value(raw: Any) -> str:
    value = "" if fields.is_null(raw) else fields.expand(raw)
    return os.path.expanduser(value) if value.startswith("~/") else value


RunName = Annotated[Text, matching(rf"[\w.-]{{1,{MAX_RUN_NAME}}}", f"up to {MAX_RUN_NAME} letters, digits and _ . -")]
Note = Annotated[Text, matching(r"(?s:.{0,2000})", "up to 2,000 characters")]
Tag = Annotated[Text, matching(r"[^\s,]{1,60}", "a word of up to 60 characters, or a list of them, as in [icml, v2]")]
StageName = Annotated[Text, matching(r"\w[\w-]{0,39}", "a stage name of up to 40 letters, digits, _ and -")]
EnvName = Annotated[Text, matching(r"[^=\s]+", "the name of an environment variable")]
GpuId = Annotated[Expanded, matching(r"0|[1-9][0-9]*|(GPU|MIG)-\S+", "an index from nvidia-smi, or a UUID")]
GpuIds = Annotated[list[GpuId], BeforeValidator(fields.separated(", ")), AfterValidator(fields.filled)]
Line = Annotated[Expanded, matching(r"[^\r\n]+", "one line of text")]
Address = Annotated[Line, matching(r"[^@\s<>,;]+@[^@\s<>,;]+|[^<>]*<[^@\s<>]+@[^@\s<>]+>", "a mail address")]
HostName = Annotated[Expanded, matching(r"[^\s/@:]+|[0-9a-fA-F:]+", "a host name, with the port in `port`")]
Timeout = Annotated[Seconds, nonzero("no job can finish in no time. For no limit, leave this key out.")]
FunctionPath = Annotated[str, dotted_path("a function's dotted path, such as package.module.fit")]
ArgsStyle = Annotated[str, choice("space", "equals", "hydra")]


class ResourceKeys(Section):
    synonyms = {"mem": "memory", "ram": "memory", "num_gpus": "gpus", "cores": "cpus", "devices": "gpu_ids"}

    gpus: Annotated[int, whole(0)] | None = None
    per_gpu: Annotated[int, whole(1, auto=AUTO)] | None = None
    gpu_memory: Bytes | None = None
    gpu_ids: GpuIds | None = None
    gpu_names: Annotated[str, choice("auto", "uuid")] | None = None
    cpus: Annotated[int, whole(1)] | None = None
    memory: Bytes | None = None


class SnapshotKeys(Section):
    enabled: Flag = True
    ignore: OneOrMore[Text] = []
    extra: dict[str, Annotated[Text, inside("the frozen source")]] = {}

    @classmethod
    def spelt_out(cls, raw: Any) -> Any:
        return {"enabled": raw} if fields.switch(raw) is not None else raw

    @field_validator("extra", mode="before")
    @classmethod
    def _name_copies(cls, raw: Any) -> Any:
        if isinstance(raw, dict):
            return raw
        return {path: PurePosixPath(path).name for path in map(fields.text, fields.listed(raw))}


class MailKeys(Section):
    synonyms = {"user": "username", "server": "host", "sender": "from", "ssl": "tls", "recipients": "to"}
    short_key = "to"

    to: Annotated[list[Address], BeforeValidator(fields.separated(",;")), AfterValidator(fields.filled)]
    host: HostName | None = None
    port: Annotated[int, whole(1, 65535)] | None = None
    username: Line | None = None
    password: Expanded | None = Field(default=None, repr=False)
    sender: Address | None = Field(default=None, alias="from")
    tls: Annotated[str, choice("implicit", "starttls", "none", ssl="implicit", false="none", off="none")] | None = None

    @model_validator(mode="after")
    def _check_server(self) -> MailKeys:
        for name in ("port", "username", "password", "tls"):
            if self.host is None and getattr(self, name) is not None:
                raise BadKey([name], "this needs `host` too: a config's settings are never mixed with the consumer's.")
        if self.password and not self.username:
            raise BadKey(["password"], "this needs `username` too.")
        return self


class TrackKeys(Section):
    tensorboard: Flag = False
    wandb: dict[str, AnyValue] | None = None

    @classmethod
    def spelt_out(cls, raw: Any) -> Any:
        given = raw if isinstance(raw, dict) else {fields.text(name): Value.of(True) for name in fields.listed(raw)}
        wandb = fields.switch(given.get("wandb"))
        return given if wandb is None else {**given, "wandb": {} if wandb else Value.of(None)}

    def planned(self) -> Tracking:
        wandb = None if self.wandb is None else {key: value.data for key, value in self.wandb.items()}
        return Tracking(self.tensorboard, wandb)


class Common(Section):
    """The keys of every config."""

    synonyms = {
        **{name: f"resources.{name}" for name in ResourceKeys.model_fields},
        **{"cmd": "command", "script": "command", "program": "command", "sweep": "grid", "email": "mail"},
    }

    name: RunName | None = None
    note: Note | None = None
    tags: OneOrMore[Tag] | None = None
    output: PathText = "runs"
    source: PathText | None = None
    snapshot: SnapshotKeys = Field(default_factory=SnapshotKeys)
    workdir: Annotated[str, choice("shared", "own")] = "shared"
    shared: OneOrMore[Annotated[Text, AfterValidator(_shared_path)]] = []
    python: PathText | None = None
    env: dict[EnvName, Annotated[str, PlainValidator(_env_value)]] = Field(default={}, repr=False)
    resources: ResourceKeys = Field(default_factory=ResourceKeys)
    queue: QueueName = "gpu"
    hosts: Annotated[OneOrMore[Text], AfterValidator(_some_hosts)] | None = None
    host_timeout: Annotated[Seconds, nonzero("a host is always silent for a moment. Write a time such as 1m.")] = 1800.0
    leave: OneOrMore[Text] = []
    priority: Annotated[str, choice("low", "normal", "high")] = "normal"
    timeout: Timeout | None = None
    quiet_timeout: Timeout | None = None
    grace: Seconds = 30.0
    retries: Annotated[int, whole(0)] = 0
    max_lost: Annotated[int, whole(0)] = 3
    max_parallel: Annotated[int, whole(1)] | None = None
    fail_fast: Flag = False
    reuse: Flag = False
    warm: Annotated[str, choice("auto", "false", true="auto", yes="auto", on="auto", no="false", off="false")] = "auto"
    slurm: SlurmKeys | None = None
    track: TrackKeys | None = None
    mail: MailKeys | None = None

    @field_validator("env")
    @classmethod
    def _check_env(cls, env: dict[str, str]) -> dict[str, str]:
        if "CUDA_VISIBLE_DEVICES" in env:
            raise BadKey(
                ["CUDA_VISIBLE_DEVICES"], "labq sets this for each job. Use `resources.gpu_ids`, or `gpus: 0`."
            )
        return env


class TemplateKeys(Section):
    """A run's config.yaml has the `text` too, so that a later edit of the file cannot change a resumed run."""

    short_key = "file"

    file: PathText
    text: Text | None = None


class CheckpointKeys(Section):
    synonyms = {"path": "file", "pattern": "file", "resume": "args"}

    file: Annotated[Text, inside("{out} or the working directory")]
    args: Annotated[list[str], PlainValidator(read_arguments)] | None = None


class WorkKeys(Section):
    """What a job runs, and what is read from it."""

    command: Annotated[list[str], PlainValidator(read_command)] | None = None
    function: FunctionPath | None = None
    trainer: FunctionPath | None = None
    ddp: DdpKeys | None = None
    args_style: ArgsStyle | None = None
    template: TemplateKeys | None = None
    metrics: Metrics = {}
    checkpoint: CheckpointKeys | None = None


class StageKeys(WorkKeys):
    synonyms = {"needs": "after", "depends_on": "after", "cmd": "command"}
    short_key = "command"

    after: Text | None = None
    datasets: Values | None = None
    resources: ResourceKeys = Field(default_factory=ResourceKeys)

    @field_validator("after", mode="before")
    @classmethod
    def _one_stage(cls, raw: Any) -> Any:
        if isinstance(raw, list) and len(raw) != 1:
            raise ValueError("a stage comes after one other. Chain them: it can use the {stage.out} of all before it.")
        return fields.listed(raw)[0]


def _some_grids(grids: list[dict[str, list[Value]]]) -> list[dict[str, list[Value]]]:
    return grids if any(fields.filled(grids)) else []


class Grid(WorkKeys, Common):
    synonyms = {**Common.synonyms, "prune": "search.prune", "space": "search.space"}

    grid: Annotated[OneOrMore[dict[str, SomeValues]], AfterValidator(_some_grids)] = []  # their union is run
    zip: dict[str, SomeValues] = {}
    params: dict[str, AnyValue] = {}
    exclude: OneOrMore[dict[str, AnyValue]] = []
    seeds: SomeValues = []
    datasets: SomeValues = []
    stages: dict[StageName, StageKeys] = {}
    harmonic: dict[str, OneOrMore[Text]] = {}
    maximize: Text | None = None
    minimize: Text | None = None
    search: SearchKeys | None = None

    def grids(self) -> dict[tuple[str | int, ...], dict[str, list[Value]]]:
        """By their keys. There is at least one, which may be empty."""
        if len(self.grid) > 1:
            return {("grid", index): grid for index, grid in enumerate(self.grid)}
        return {("grid",): self.grid[0] if self.grid else {}}

    def optional_parameters(self) -> dict[str, int]:
        """Those that only some of the grids have, each with the index of a grid that lacks it."""
        names = dict.fromkeys(name for grid in self.grid for name in grid)
        lacking = {name: next((i for i, grid in enumerate(self.grid) if name not in grid), None) for name in names}
        return {name: index for name, index in lacking.items() if index is not None}

    def parameters(self) -> dict[tuple[str | int, ...], list[str]]:
        """Their names, by the key of each section that has some."""
        space = self.search.space if self.search else {}
        grids = {key: [*grid] for key, grid in self.grids().items()}
        return {**grids, ("zip",): [*self.zip], ("search", "space"): [*space], ("params",): [*self.params]}

    @field_validator("seeds")
    @classmethod
    def _check_seeds(cls, seeds: list[Value]) -> list[Value]:
        for index, seed in enumerate(seeds):
            if not re.fullmatch(r"[-+]?[0-9][0-9_]*", str(seed)) and type(seed.data) is not int:
                raise BadKey([index], f"expected whole numbers, as in [1, 2, 3], got {fields.describe(seed)}.")
        return seeds
