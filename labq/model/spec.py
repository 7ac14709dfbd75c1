"""What a run is to do: a `Plan` of `Stage`s, and its `Job`s.

Every config format becomes one plan and a list of jobs. What jobs share stands once, in the plan, so that a job stays
small in Redis.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from labq.model.codec import Json
from labq.model.search import Search
from labq.model.values import Value

PathMap = Callable[[str], str]  # respells a path in the project, and leaves any other text alone

LOCAL = "local"  # in `hosts`: every worker that is on no host by SSH
MAIN_STAGE = "main"  # the only stage of a config without `stages`
ALL = -1  # as many ranks, or cards, as a worker has room for when it is empty
AUTO = -1  # as many jobs on a card as fit and help; see workers/packing.py


@dataclass(frozen=True)
class Resources:
    """What a job books. None means that the config did not say."""

    gpus: int | None = None
    per_gpu: int | None = None  # or AUTO
    gpu_memory: int | None = None  # bytes
    gpu_ids: list[str] | None = None  # nvidia-smi indexes, or UUIDs
    cpus: int | None = None
    ranks: int | None = None  # that labq starts on each worker, or ALL; None for a job that is no group
    nodes: int = 1  # workers. All else here is booked on each of them
    gpu_names: str | None = None  # "uuid" to have UUIDs in CUDA_VISIBLE_DEVICES even where indexes would do
    memory: int | None = None  # bytes of the host's, for all ranks together
    hub_gpu_ids: list[str] | None = None  # the submitter's CUDA_VISIBLE_DEVICES, in a run that also has hosts by SSH


@dataclass(frozen=True)
class Metric:
    """Where one number comes from: `text` or `regex` in the output or in `file`, `key` in `file`, or `tensorboard`.

    With none of these, it is the number of that name (or of `key`) that the job returned or gave to `labq.log`.
    """

    name: str
    text: str | None = None
    regex: str | None = None
    file: str | None = None  # a path or glob under {out}
    key: str | None = None
    keep: str = "last"
    fallback: Metric | None = None  # tried when this source gives nothing
    tensorboard: str | None = None  # a tag. `file` narrows the event files
    step: str | None = None  # beside `text` or `regex`, a pattern of either kind. Otherwise a key
    last: int | None = None  # how many values `keep: mean` takes
    at: str | None = None  # the metric of the same stage at whose kept step this one is taken

    @property
    def is_logged(self) -> bool:
        return not (self.text or self.regex or self.file or self.tensorboard)


@dataclass(frozen=True)
class Template:
    """The file that `{config}` is made from, cut at each place where the value of a parameter goes."""

    suffix: str
    parts: list[str]  # text, name, text, ..., text
    paths: dict[str, list[str]] | None = None  # of a W&B sweep: where each parameter stands in a nested config
    defaults: dict[str, str] | None = None  # the file's own text, for the parameters that only some points have


@dataclass(frozen=True)
class Checkpoint:
    """How a job goes on from what an earlier attempt of its own has saved."""

    file: str  # a path or glob, under {out} or else in the job's own working directory
    args: list[str] = field(default_factory=list)  # added to the command if it matches; {checkpoint} is the newest


@dataclass(frozen=True)
class Stage:
    """One command or function, run once for each point, dataset and seed."""

    name: str = MAIN_STAGE
    command: list[str] | None = None  # split into arguments, with its placeholders unfilled
    function: str | None = None
    args_style: str = "space"
    template: Template | None = None
    after: str | None = None  # a stage
    metrics: list[Metric] = field(default_factory=list)
    resources: Resources = Resources()
    backend: str = "auto"  # of a group
    is_trainer: bool = False  # `function` names a labq.Trainer
    checkpoint: Checkpoint | None = None
    uses_hydra: bool = False  # by its script's text, whatever `args_style` says
    env: dict[str, str] = field(default_factory=dict)  # the entries of `env` that pass it values, as they are written

    @property
    def command_text(self) -> str:
        """Its command or its function, for people. Nothing is quoted."""
        return " ".join(self.command or [self.function or ""])


@dataclass(frozen=True)
class Policy:
    """How a run's jobs are scheduled, and when they are given up."""

    queue: str = "gpu"
    priority: str = "normal"
    timeout_s: float | None = None
    grace_s: float = 30.0
    retries: int = 0
    max_lost: int = 3
    fail_fast: bool = False
    warm: bool = True  # jobs may be forked from a parent that has imported their libraries
    quiet_timeout_s: float | None = None
    max_parallel: int | None = None  # as the config has it; the ledger knows what `labq limit` has made of it
    hosts: list[str] | None = None  # names of hosts by SSH, and LOCAL; None for all
    host_timeout_s: float = 1800.0  # how long a host by SSH may be silent before its running jobs move
    leave: list[str] = field(default_factory=list)  # patterns of outputs that stay on such a host until `labq fetch`


@dataclass(frozen=True)
class Goal:
    metric: str
    maximize: bool


@dataclass(frozen=True)
class Job:
    """One thing to execute: a point, dataset and seed in one stage."""

    name: str  # unique in its run, and safe as a file name
    id: str  # a digest of what it computes
    stage: str = MAIN_STAGE
    point: dict[str, Value] = field(default_factory=dict)
    dataset: Value | None = None
    seed: Value | None = None
    after: str | None = None  # the job that must succeed first
    upstream: dict[str, str] = field(default_factory=dict)  # stage -> job, for `after`, its `after`, and so on
    behind: str | None = None  # a job that must end first, well or badly
    out: str | None = None  # an absolute `{out}` of the job's own, which labq does not create
    variables: dict[str, str] = field(default_factory=dict)  # placeholders that are no parameters

    def with_paths(self, respell: PathMap) -> Job:
        if not self.out:  # only a job that has a folder of its own has paths among its variables
            return self
        return replace(self, out=respell(self.out), variables={key: respell(it) for key, it in self.variables.items()})


@dataclass(frozen=True)
class Work:
    """One job, with the parts of its plan that say what it computes."""

    job: Job
    stage: Stage
    fixed: dict[str, Value]

    def values(self) -> dict[str, Value]:
        """Its parameters, swept and then fixed, and its seed and dataset."""
        own = {"seed": self.job.seed, "dataset": self.job.dataset}
        return {**self.job.point, **self.fixed, **{name: value for name, value in own.items() if value}}

    def data(self) -> Json:
        return {name: value.data for name, value in self.values().items()}


@dataclass(frozen=True)
class Tracking:
    """Where `labq.log` also goes."""

    tensorboard: bool = False
    wandb: Json | None = None  # the user's arguments for `wandb.init`


@dataclass(frozen=True)
class DatasetPlan:
    """The dataset that a record run fills."""

    ds_dir: str
    start_seed: int
    n_chunks: int
    n_frames_per_chunk: int
    train_ratio: float
    format: str


@dataclass(frozen=True)
class DeptLayout:
    """Where a DePT run writes. Each of its jobs names its point in `variables`."""

    mode: str
    root: str
    result: str
    stem: str

    def csv(self, point: str) -> Path:
        name = f"{self.stem}-{point}" if point else self.stem
        return Path(self.result, f"{name.replace('/', '-')}.csv")


@dataclass(frozen=True)
class Plan:
    """What all the jobs of a run share. It holds no secret."""

    name: str
    source: str  # the absolute path of the user's project
    python: str
    stages: dict[str, Stage]  # each after the one that it waits for
    kind: str = "grid"
    python_on_path: bool = False  # jobs find `python`, and the programs beside it, first on their PATH
    frozen: bool = True  # jobs work in the run's src/, not in `source`
    own_workdir: bool = False  # each job works in a copy of src/
    shared: list[str] = field(default_factory=list)  # paths in src/ that jobs use together; a folder's ends in /
    former_sources: list[str] = field(default_factory=list)  # where the project lay before it was moved or copied
    params: dict[str, Value] = field(default_factory=dict)  # the fixed ones
    policy: Policy = Policy()
    goal: Goal | None = None
    harmonic: dict[str, list[str]] = field(default_factory=dict)
    search: Search | None = None
    track: Tracking | None = None
    dataset: DatasetPlan | None = None
    dept: DeptLayout | None = None
    note: str | None = None  # like `tags`, None if the config does not say. A resume then keeps the run's
    tags: list[str] | None = None
    env_digests: list[str] = field(default_factory=lambda: [""])  # of each `env` that the run has had; "" for none

    def params_of(self, job: Job) -> dict[str, Value]:
        """Every parameter of a job, swept and then fixed; seed and dataset aside."""
        return {**job.point, **self.params}

    def work(self, job: Job) -> Work:
        return Work(job, self.stages[job.stage], self.params)

    def with_paths(self, respell: PathMap) -> Plan:
        """With every path that labq made absolute respelt. One that the user typed as a value stays as it was typed."""
        plan = replace(self, source=respell(self.source), python=respell(self.python))
        if self.dataset:
            dataset = replace(self.dataset, ds_dir=respell(self.dataset.ds_dir))
            plan = replace(plan, dataset=dataset, params=self.params | {"ds_dir": Value.of(dataset.ds_dir)})
        if self.dept:
            dept = replace(self.dept, root=respell(self.dept.root), result=respell(self.dept.result))
            stages = {name: _with_data_root(stage, respell) for name, stage in self.stages.items()}
            plan = replace(plan, dept=dept, stages=stages)
        return plan


def _with_data_root(stage: Stage, respell: PathMap) -> Stage:
    """It is the one word of a DePT command that labq makes absolute."""
    command = list(stage.command or ())
    index = command.index("--root") + 1
    command[index] = respell(command[index])
    return replace(stage, command=command)


@dataclass(frozen=True)
class Mail:
    """Whom to tell at the end. Without `host`, the consumer's own server is used. Kept in the ledger only."""

    to: list[str]
    host: str | None = None
    port: int | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    sender: str | None = None
    tls: str | None = None  # implicit, starttls or none; by default it follows from the port
