"""The keys under `metrics`. docs/howto/metrics.md describes them."""

from __future__ import annotations

import re
from itertools import permutations
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, model_validator

from labq.reading.reports import MAX_LAST
from producers.config import fields
from producers.config.document import clip, suggest
from producers.config.fields import Text, choice, inside, whole
from producers.config.messages import BadKey, Section


class MetricKeys(Section):
    synonyms = {"pattern": "text", "path": "file", "column": "key", "reduce": "keep", "tag": "tensorboard", "x": "step"}
    short_key = "text"

    text: Text | None = None
    regex: Text | None = None
    file: Annotated[Text, inside("{out}")] | None = None
    key: Text | None = None
    tensorboard: Text | None = None
    step: Text | None = None
    keep: Annotated[str, choice("last", "min", "max", "mean")] = "last"
    last: Annotated[int, whole(1, MAX_LAST)] | None = None
    at: Text | None = None

    @model_validator(mode="after")
    def _check_source(self) -> MetricKeys:
        given = [name for name in ("text", "regex", "key", "tensorboard") if getattr(self, name) is not None]
        if len(given) > 1:
            raise BadKey([given[1]], f"a metric has one source. Keep `{given[0]}` or `{given[1]}`.")
        if self.text is not None and self.text.count("{}") != 1:
            raise ValueError(f'`{clip(self.text)}` must hold {{}} once, where the number stands, as in "loss: {{}}".')
        try:
            re.compile(self.regex or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise BadKey(["regex"], f"not a valid regular expression ({error}). Mend it, or use `text`.") from None
        if self.tensorboard is not None and self.tensorboard.strip().lower() in ("", "true", "false"):
            raise BadKey(["tensorboard"], "name the scalar's tag, as in `tensorboard: val/loss`.")
        return self

    @model_validator(mode="after")
    def _check_step(self) -> MetricKeys:
        if self.step is None:
            return self
        if self.tensorboard:
            raise BadKey(["step"], "TensorBoard's events have their steps. Remove this.")
        if not (self.text or self.regex):
            if "{}" in self.step or not self.step:
                raise BadKey(["step"], "without `text` or `regex`, this names a key, as in `step: epoch`.")
        elif self.step.count("{}") != 1 and ("{}" in self.step or not _has_group(self.step)):
            advice = 'Put {} where the number stands, as in "epoch {}", or write a regex with a group.'
            raise BadKey(["step"], f"`{clip(self.step)}` is no pattern for one number. {advice}")
        return self

    @model_validator(mode="after")
    def _check_reduction(self) -> MetricKeys:
        if self.at is not None and ("keep" in self.model_fields_set or self.last):
            other = "last" if self.last else "keep"
            raise BadKey([other], f"`at` has chosen the value already. Remove this, or move it to `{clip(self.at)}`.")
        if self.last and self.keep != "mean":
            raise BadKey(["last"], "this says how many values a mean takes. Add `keep: mean`, or remove it.")
        return self


def _has_group(regex: str) -> bool:
    try:
        return re.compile(regex).groups > 0
    except (re.error, OverflowError, RecursionError):
        return False


def _check_at(metrics: dict[str, MetricKeys]) -> dict[str, MetricKeys]:
    for name, keys in metrics.items():
        path, other = [name], keys
        while other.at is not None:
            if other.at in path:
                circle = " at ".join(f"`{clip(each)}`" for each in [*path, other.at])
                raise BadKey([name, "at"], f"{circle} is a circle. Name a metric with `keep: min` or `keep: max`.")
            if other.at not in metrics:
                advice = suggest(other.at, [each for each in metrics if each != path[-1]])
                raise BadKey([path[-1], "at"], f"`{clip(other.at)}` is not among this stage's metrics. {advice}")
            path.append(other.at)
            other = metrics[other.at]
        if keys.at is not None and (why := _why_not_at(name, keys, path[-1], other)):
            raise BadKey([name, "at"], why)
    return metrics


def _why_not_at(name: str, keys: MetricKeys, anchor: str, theirs: MetricKeys) -> str | None:
    if theirs.keep == "mean":
        return f"`{clip(anchor)}` is a mean, which has no step. Name a metric with `keep: min` or `keep: max`."
    for (one, first), (other, second) in permutations([(name, keys), (anchor, theirs)]):
        is_counted = (second.text or second.regex or second.file) and not (second.step or second.tensorboard)
        if (first.step or first.tensorboard) and is_counted:
            return f"`{clip(one)}` has steps and `{clip(other)}` has none. Give `{clip(other)}` a `step`."
    is_keyed = not (keys.text or keys.regex or keys.tensorboard or theirs.text or theirs.regex or theirs.tensorboard)
    steps = {each.step.rpartition(".")[2].casefold() for each in (keys, theirs) if each.step}
    if is_keyed and keys.file == theirs.file and len(steps) > 1:
        return f"`{clip(name)}` and `{clip(anchor)}` count different steps. Give both the same `step`."
    return None


def _name_metrics(raw: Any) -> Any:
    if isinstance(raw, dict):
        return raw
    named: dict[str, Any] = {}
    for item in fields.listed(raw):
        entries = item if isinstance(item, dict) else {fields.text(item): {}}
        for name in entries:
            if name in named or "{}" in name:
                raise ValueError(f'each metric needs a name of its own, as in `name: "pattern"`; see `{clip(name)}`.')
        named |= entries
    return named


Metrics = Annotated[dict[str, MetricKeys], BeforeValidator(_name_metrics), AfterValidator(_check_at)]
