"""The config that runs a tuning run's winners again, on seeds that had no part in choosing them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterable, Sequence

from labq.errors import BadInput
from labq.model.spec import Job
from labq.model.values import Value
from producers.config import Document, Node
from producers.config.document import clip
from producers.planning.kinds import plan_document
from producers.planning.stored import stored_config
from results.analysis.aggregate import identity
from results.kinds import kind_of
from results.narrowing import config_text, point_key
from results.view import RunView

MIN_SEEDS = 3
MAX_SEEDS = 10_000


def fresh_seeds(view: RunView, asked: str | None) -> list[Value]:
    """`asked` is a count, or seeds with commas. By default as many as the run has, at least three; or none."""

    def seeds_of(jobs: Iterable[Job]) -> set[int]:
        seeds = {str(job.seed or view.plan.params_of(job).get("seed")).replace("_", "") for job in jobs}
        return {int(seed, 16 if "x" in seed else 10) for seed in seeds if re.fullmatch(r"[-+]?\d+|0x[\da-fA-F]+", seed)}

    current = seeds_of(view.jobs)
    used = current | seeds_of(view.run.read_retired())
    if asked is None:
        count = max(MIN_SEEDS, len(current)) if current else 0
    elif re.fullmatch(r"[0-9]{1,5}", asked) and 0 < int(asked) <= MAX_SEEDS:
        count = int(asked)
    elif re.fullmatch(r"([0-9]{1,20}, *)+[0-9]{0,20}", asked):
        listed = list(dict.fromkeys(map(int, re.findall("[0-9]+", asked))))
        if stale := [seed for seed in listed if seed in used]:
            raise BadInput(f"Seed {stale[0]} was used in tuning, so it confirms nothing. Give others, or just a count.")
        return list(map(Value.of, listed))
    else:
        raise BadInput(
            f"--seeds takes a count from 1 to {MAX_SEEDS:,}, or seeds with commas as in 10,11,12; not `{clip(asked)}`."
        )
    free = (seed for seed in itertools.count(max(0, min(used, default=1))) if seed not in used)
    return list(map(Value.of, itertools.islice(free, count)))


def confirming_config(view: RunView, jobs: Sequence[Job], seeds: Sequence[Value], notes: Sequence[str]) -> str:
    """Its paths are absolute, so it may be saved anywhere. It is planned here, to see that it runs these jobs alone."""
    config = kind_of(view).narrowed(stored_config(view.run).root.plain(), jobs, seeds)
    try:
        planned = plan_document(Document(Node.of(config)), kind=view.plan.kind, check_files=False)
    except BadInput as error:
        raise BadInput(f"The config for the best points would be refused: {error}") from None

    def places(fixed: dict[str, Value], jobs: Iterable[Job]) -> set[Hashable]:
        return {(job.stage, point_key(job.point | fixed), identity(job.dataset)) for job in jobs}

    if places(planned.plan.params, planned.jobs) != places(view.plan.params, jobs):
        raise BadInput(
            "No one config runs just these points, each on its own datasets. "
            "Write one for each dataset, with --where dataset=NAME."
        )
    return config_text(view.plan, config, "final", notes)
