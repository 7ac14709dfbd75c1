"""The keys of a `search` block. docs/howto/search.md describes them."""

from __future__ import annotations

import math
from typing import Annotated, Any

from pydantic import PlainValidator

from labq.model.search import Dimension
from labq.model.sweep import fingerprint
from labq.model.values import Value
from producers.config.document import as_value, clip, suggest
from producers.config.fields import Text, choice, describe, switch, whole
from producers.config.messages import BadKey, Section

_KINDS = ("uniform", "log", "int", "log_int", "normal", "log_normal", "choice")
_SYNONYMS = {"loguniform": "log", "log_uniform": "log", "float": "uniform", "randint": "int", "values": "choice"}
_LARGEST = 1e300
_MAX_STEPS = 2**53


def read_number(raw: Any) -> float:
    number = raw.data if isinstance(raw, Value) else None
    if isinstance(number, bool) or not isinstance(number, (int, float)) or not abs(number) <= _LARGEST:
        raise ValueError(f"expected a finite number, got {describe(raw)}.")
    return number


Number = Annotated[float, PlainValidator(read_number)]


def checked(dimension: Dimension) -> Dimension:
    """Raises ValueError for a dimension that nothing can be drawn from."""
    kind, a, b = dimension.kind, dimension.a, dimension.b
    if kind == "choice":
        marks = list(map(fingerprint, dimension.values))
        if not marks:
            raise ValueError("the list is empty. Give at least one value.")
        if len(set(marks)) < len(marks):
            twice = next(value for value, mark in zip(dimension.values, marks, strict=True) if marks.count(mark) > 1)
            raise ValueError(f"`{clip(twice)}` is listed twice. Remove one.")
    elif kind in ("normal", "log_normal"):
        if b <= 0:
            raise ValueError(f"the deviation is {b:g}. Give one above zero.")
    elif kind == "beta":
        if min(a, b) <= 0:
            raise ValueError("a beta distribution has no shape of zero or less. Give `a` and `b` above zero.")
    elif a > b:
        raise ValueError(f"the bounds are reversed. Put the lower one, {b:g}, first.")
    elif kind in ("log", "log_int") and a <= 0:
        least = "1e-5" if kind == "log" else "1"
        raise ValueError(f"a log range cannot reach zero. Start it above, as at {least}, or use a uniform one.")
    elif kind in ("int", "log_int") and not all(isinstance(n, int) for n in (a, b, dimension.step or 1)):
        raise ValueError("these must be whole numbers. For fractions, use `uniform` or `log`.")
    elif (kind in ("int", "log_int") or dimension.step) and (b - a) / (dimension.step or 1) > _MAX_STEPS:
        raise ValueError("the range has too many steps to count. Narrow it, or use `uniform` with no step.")
    return dimension


def _dimension(raw: Any) -> Dimension:
    if isinstance(raw, list):
        return checked(Dimension("choice", values=[as_value(item) for item in raw]))
    kinds = [name for name in raw if name != "step"] if isinstance(raw, dict) else []
    for name in kinds:
        if name not in _KINDS:
            advice = f"Did you mean `{_SYNONYMS[name]}`?" if name in _SYNONYMS else suggest(name, _KINDS)
            raise BadKey([name], f"unknown distribution. {advice} Write it as in {{log: [1e-5, 1e-1]}}.")
    if len(kinds) != 1:
        raise ValueError(
            f"expected a list or one distribution, such as {{uniform: [0, 0.5]}}, got {describe(raw)}. "
            "A fixed value goes in `params`."
        )
    kind, given = kinds[0], raw[kinds[0]]
    if "step" in raw and kind not in ("uniform", "int"):
        raise BadKey(["step"], "only `uniform` and `int` take a step. Remove it.")
    if not isinstance(given, list) or (kind != "choice" and len(given) != 2):
        form = "[a, b, c]" if kind == "choice" else "[mean, deviation]" if "normal" in kind else "[low, high]"
        raise BadKey([kind], f"write {form}.")
    if kind == "choice":
        return _dimension(given)
    step = read_number(raw["step"]) if "step" in raw else None
    if step is not None and step <= 0:
        raise BadKey(["step"], "give a step above zero.")
    a, b = map(read_number, given)
    if kind in ("int", "log_int"):  # 1e3 is a whole number too
        a, b = (int(bound) if bound == math.floor(bound) else bound for bound in (a, b))
    return checked(Dimension(kind, a, b, step))


class PruneKeys(Section):
    synonyms = {"eta": "factor", "reduction_factor": "factor", "min_iter": "min_step", "metric": "maximize"}

    method: Annotated[str, choice("asha", "none")] = "asha"
    min_step: Annotated[int, whole(1)] = 1
    factor: Annotated[int, whole(2, 1000)] = 3
    maximize: Text | None = None
    minimize: Text | None = None

    @classmethod
    def spelt_out(cls, raw: Any) -> Any:
        if isinstance(raw, dict):
            return raw
        return {"method": raw if (flag := switch(raw)) is None else Value.of("asha" if flag else "none")}


class SearchKeys(Section):
    synonyms = {
        **dict.fromkeys(("trials", "n_trials", "run_cap", "num_samples"), "points"),
        **{"parameters": "space", "sampler": "method", "pruner": "prune", "early_terminate": "prune"},
    }

    method: Annotated[str, choice("tpe", "random", "grid", bayes="tpe")] | None = None
    points: Annotated[int, whole(1)] | None = None
    seed: Annotated[int, whole(0)] = 0
    space: dict[str, Annotated[Dimension, PlainValidator(_dimension)]] = {}
    prune: PruneKeys | None = None
    target: Number | None = None
