"""What the name of a metric means in each run, and whether more of it is better."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from labq.model.spec import Plan
from results.analysis.aggregate import Column, Summary, find_column

_LOWER_IS_BETTER = re.compile(r"loss|err|error|ppl|perplexity|nll|r?mse|mae|wer|cer|fid|ece")
_HIGHER_IS_BETTER = re.compile(r"acc|accuracy|top|f1|precision|recall|auc|auroc|m?ap|m?iou|bleu|rouge|psnr|ssim|reward")
_SPLITS = {"train", "val", "valid", "validation", "dev", "eval", "test"}


class RunMetrics:
    def __init__(self, plan: Plan, summary: Summary) -> None:
        self.plan, self.summary = plan, summary
        self._columns: dict[str, Column | None] = {}

    def column(self, name: str) -> Column | None:
        if name not in self._columns:
            self._columns[name] = find_column(self.summary.columns, name)
        return self._columns[name]

    def parts(self, name: str) -> Sequence[str]:
        """Of a harmonic mean. Any other metric has none."""
        return self.plan.harmonic.get(name, ())

    def stated_directions(self, asked: Mapping[str, bool]) -> dict[str, bool]:
        """By label, whether more is better. Of the sources below, a later one wins."""
        said = [
            (f"{stage.name}.{metric.name}", metric.keep == "max")
            for stage in self.plan.stages.values()
            for metric in stage.metrics
            if metric.keep in ("min", "max")
        ]
        goal = self.summary.goal
        wished = [*([(goal.metric, goal.maximize)] if goal else []), *asked.items()]
        for name, parts in self.plan.harmonic.items():
            said += [(each, dict(wished).get(name, True)) for each in (name, *parts)]
        return {column.label: up for name, up in [*said, *wished] if (column := self.column(name))}


def direction(name: str, runs: Sequence[RunMetrics], asked: Mapping[str, bool], *, by_kin: bool) -> bool | None:
    """Whether more is better: as the user or a config says, or else as the name suggests.

    With `by_kin`, failing that, as the text that it is read by suggests, or as is said of it on another split.
    """

    def hints() -> Iterator[bool | None]:
        columns = [(run, column) for run in runs if (column := run.column(name))]
        yield from (run.stated_directions(asked).get(column.label) for run, column in columns)
        yield _guess(name)
        for run, column in columns if by_kin else ():
            declared = run.plan.stages[column.stage].metrics if column.stage else []
            yield from (_guess(each.text or each.key or "") for each in declared if each.name == column.name)
            stated = run.stated_directions(asked)
            yield from (up for label, up in stated.items() if _without_split(label) == _without_split(name))

    return next((hint for hint in hints() if hint is not None), None)


def _words(text: str) -> list[str]:
    return re.findall(r"f1|[a-z]+", text.lower())


def _without_split(name: str) -> list[str]:
    return [word for word in _words(name) if word not in _SPLITS]


def _guess(name: str) -> bool | None:
    if any(map(_LOWER_IS_BETTER.fullmatch, _words(name))):  # first, for top1_error
        return False
    return True if any(map(_HIGHER_IS_BETTER.fullmatch, _words(name))) else None
