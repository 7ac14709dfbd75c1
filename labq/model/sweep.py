"""From a point to its jobs, each with a name and an identity.

Neither depends on the other jobs of the run, so a run can grow without renaming anything. The name follows from where
the job stands (stage, point, dataset and seed), and the identity from everything that it computes.
"""

from __future__ import annotations

import hashlib
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from labq.model.spec import MAIN_STAGE, Job, Plan, Stage
from labq.model.values import Value

MAX_NAME_BYTES = 100

# A name reads `stage.key-value_key-value_dataset_seed-1`. Text of these forms leaves only one way to read it back;
# anything else earns `__digest`. Capitals do too, since some file systems ignore case.
_PLAIN_KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9.-]*(_[A-Za-z0-9.-]+)*")
_PLAIN_VALUE = re.compile(r"[a-z0-9.-]+")
_PLAIN_DATASET = re.compile(r"[a-z0-9][a-z0-9.-]*(_[a-z0-9.-]+)*")
_PLAIN_STAGE = re.compile(r"[a-z0-9][a-z0-9-]*(_[a-z0-9-]+)*(?<!-)")
_SPELT_LIKE_NO_TEXT = re.compile(r"-?(\.?[0-9][0-9a-fox._-]*|\.?inf|\.?nan)|true|false|null")
_UNSAFE = re.compile(r"[^A-Za-z0-9._-]+")
_LABEL_CHARS = 40
_NAME_DIGEST_CHARS = 12

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class _Part(NamedTuple):
    """What a stage, parameter, dataset or seed gives to a job's name and identity."""

    label: str
    is_exact: bool  # the label alone tells it from any other
    digest: str


class _Slot(NamedTuple):
    """One of the jobs that every point has."""

    stage: str
    dataset: Value | None
    seed: Value | None
    parent: int | None  # an earlier slot
    head: str  # of the name
    tail: list[str]
    is_exact: bool
    for_name: str  # what it gives to the digest in a job's name
    for_id: str


class Sweep:
    """Makes the jobs of any point of a plan.

    `datasets` maps a stage to those that it runs on. A job follows the `after` job with the same dataset and seed, or
    with the same seed where that stage has at most one dataset.
    """

    def __init__(self, plan: Plan, datasets: Mapping[str, Sequence[Value]], seeds: Sequence[Value]) -> None:
        self._fixed = [_parameter(name, value).digest for name, value in plan.params.items()]
        self._slots = _slots(plan, datasets, seeds)
        # Points share their values. Each entry keeps its value alive, so that no other can take its id().
        self._known: dict[tuple[str, int], tuple[_Part, Value]] = {}

    def jobs(self, point: dict[str, Value]) -> list[Job]:
        """The point's jobs by stage, dataset and seed, so each comes after the one that it waits for."""
        parts = [self._part(name, value) for name, value in point.items()]
        labels = [part.label for part in parts]
        is_exact = all(part.is_exact for part in parts)
        digests = [part.digest for part in parts]
        swept, every = "".join(sorted(digests)), "".join(sorted(digests + self._fixed))
        jobs: list[Job] = []
        for slot in self._slots:
            body = "_".join(labels + slot.tail)
            name = f"{slot.head}.{body}" if slot.head and body else slot.head or body or MAIN_STAGE
            if not (is_exact and slot.is_exact and len(name) <= MAX_NAME_BYTES):
                digest = _digest(slot.for_name + swept)[:_NAME_DIGEST_CHARS]
                name = f"{name[: MAX_NAME_BYTES - len(digest) - 2].strip('._-') or 'job'}__{digest}"
            parent = None if slot.parent is None else jobs[slot.parent]
            identity = _id(slot.for_id, every, parent)
            after, upstream = (parent.name, {**parent.upstream, parent.stage: parent.name}) if parent else (None, {})
            jobs.append(Job(name, identity, slot.stage, point, slot.dataset, slot.seed, after, upstream))
        return jobs

    def _part(self, name: str, value: Value) -> _Part:
        key = (name, id(value))
        if key not in self._known:
            self._known[key] = (_parameter(name, value), value)
        return self._known[key][0]


def fingerprint(value: Value) -> str:
    """Equal for values that are spelt and typed alike, whatever the order of their keys."""
    return _canonical([value.text, value.data])


def job_id(
    stage: Stage, params: Mapping[str, Value], dataset: Value | None, seed: Value | None, parent: Job | None
) -> str:
    """The id that `Sweep` gives to such a job."""
    parts = [part for part in (dataset and _dataset(dataset), seed and _parameter("seed", seed)) if part]
    every = "".join(sorted(_parameter(name, value).digest for name, value in params.items()))
    return _id(_place(stage, parts) + _work(stage), every, parent)


def _id(place_and_work: str, parameters: str, parent: Job | None) -> str:
    return _digest(f"{place_and_work}{parameters}/{parent.id if parent else ''}")


def _place(stage: Stage, dataset_and_seed: Sequence[_Part]) -> str:
    return f"{stage.name}/{''.join(part.digest for part in dataset_and_seed)}/"


def _work(stage: Stage) -> str:
    template = stage.template and {key: item for key, item in vars(stage.template).items() if item is not None}
    return _digest(_canonical([stage.command, stage.function, stage.args_style, template]))


def _slots(plan: Plan, datasets: Mapping[str, Sequence[Value]], seeds: Sequence[Value]) -> list[_Slot]:
    slots: list[_Slot] = []
    first_slot: dict[tuple[str, str], int] = {}  # by stage and dataset; the other seeds follow it
    seed_parts = [(seed, seed and _parameter("seed", seed)) for seed in _or_none(seeds)]
    for stage in plan.stages.values():
        head = "" if list(plan.stages) == [MAIN_STAGE] else _tidy(stage.name)
        work = _work(stage)
        for dataset in _or_none(datasets.get(stage.name, ())):
            dataset_part = None if dataset is None else _dataset(dataset)
            key = "" if dataset_part is None or len(datasets[stage.name]) == 1 else dataset_part.digest
            first_slot[stage.name, key] = len(slots)
            parents = None
            if stage.after is not None:
                is_shared = (stage.after, "") in first_slot
                parents = first_slot[stage.after, dataset_part.digest if dataset_part and not is_shared else ""]
            for offset, (seed, seed_part) in enumerate(seed_parts):
                parts = [part for part in (dataset_part, seed_part) if part]
                is_exact = bool(_PLAIN_STAGE.fullmatch(stage.name)) and all(part.is_exact for part in parts)
                place = _place(stage, parts)
                parent = None if parents is None else parents + offset
                tail = [part.label for part in parts]
                slots.append(_Slot(stage.name, dataset, seed, parent, head, tail, is_exact, place, place + work))
    return slots


def _or_none(values: Sequence[Value]) -> Sequence[Value | None]:
    return [*values] if values else [None]


def _parameter(name: str, value: Value) -> _Part:
    digest = _digest(f"{name}={fingerprint(value)}")
    if _PLAIN_KEY.fullmatch(name) and _is_plain(value, _PLAIN_VALUE):
        return _Part(f"{name}-{value.text}", True, digest)
    return _Part(f"{_tidy(name)}-{_tidy(value)}", False, digest)


def _dataset(value: Value) -> _Part:
    is_plain = _is_plain(value, _PLAIN_DATASET)
    return _Part(value.text if is_plain else _tidy(value), is_plain, _digest(f"dataset={fingerprint(value)}"))


def _is_plain(value: Value, form: re.Pattern[str]) -> bool:
    if not isinstance(value.text, str) or len(value.text) > _LABEL_CHARS or not form.fullmatch(value.text):
        return False
    if isinstance(value.data, str):
        return not _SPELT_LIKE_NO_TEXT.fullmatch(value.text)  # "1" beside 1
    return not (isinstance(value.data, float) and value.text.lstrip("-").isdigit())  # `!!float 1` beside 1


def _tidy(text: Any) -> str:
    letters = unicodedata.normalize("NFKD", str(text)[:MAX_NAME_BYTES])
    unaccented = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return _UNSAFE.sub("-", unaccented).replace("..", "").strip("-")[:_LABEL_CHARS]


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()
