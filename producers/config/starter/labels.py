"""From a printed line to the metrics that would read its numbers, and which of them should rank a sweep."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from labq.model.spec import Metric

SLOT = "\0"  # stands for a number in a line

_VALIDATION = {"val", "valid", "validation", "dev", "eval", "evaluation"}
_TEST = {"test", "testing"}
_SPLITS = {*_VALIDATION, *_TEST, "train", "training"}
_QUALIFIERS = {*_SPLITS, "on", "the", "set", "rate", "is", "of", "avg", "mean", "best", "final"}
_SCORE = re.compile(r"(acc|accuracy)[0-9]*|top[0-9]+|f1|(au)?roc|auc|score|map|m?iou|dice|bleu|psnr|reward|return")
_LOSS = re.compile(r"loss|err|error|r?mse|mae|ppl|perplexity|nll|wer|cer|fid|bpc")
_WORD = re.compile(r"[A-Z]?[a-z]{2,}[0-9]*|[^\W_]+")  # `valAcc` is two
_TOKEN = r"[^\W\d][\w/@.-]*"
# Up to five words, and what joins them to the number. A fraction before a percentage is passed over: 98/100 (98%).
_LABEL = re.compile(
    rf"""(?<![\w{SLOT}])(?<!\w[/@.-])(?!INFO\b)(?P<text>['"]?(?:{_TOKEN}(?<!\.):? ){{0,4}}{_TOKEN}"""
    rf"""(?: ?\([\w%]+\))?['"]?(?: *[:=] *| +))"""
    rf"(?P<fraction>{SLOT}/{SLOT} \()?{SLOT}(?![/:-]{SLOT})"
)


@dataclass(frozen=True)
class Label:
    metric: Metric
    slot: int  # which of its line's numbers it reads

    @property
    def words(self) -> list[str]:
        return self.metric.name.split("_")

    @property
    def is_loss(self) -> bool:
        return any(map(_LOSS.fullmatch, self.words))

    @property
    def is_measure(self) -> bool:
        """Whether it is a score or a loss, by its last words: `error rate` is one, and `error at line` is none."""
        words = [word for word in self.words if word not in _QUALIFIERS and not word.isdecimal()]
        return bool(words and (_SCORE.fullmatch(words[-1]) or _LOSS.fullmatch(words[-1])))

    @property
    def is_test(self) -> bool:
        return not _TEST.isdisjoint(self.words)

    @property
    def is_validation(self) -> bool:
        return not _VALIDATION.isdisjoint(self.words) and not self.is_test

    def as_goal(self) -> str:
        return f"{'minimize' if self.is_loss else 'maximize'}: {self.metric.name}"

    def source(self) -> str:
        """As a config has it."""
        if self.metric.regex:
            return "{regex: '" + self.metric.regex.replace("'", "''") + "'}"
        return json.dumps(self.metric.text, ensure_ascii=False)


def name_of(text: str) -> str:
    return re.sub(r"top_(?=[0-9])", "top", "_".join(_WORD.findall(text)).lower())


def regex_of(text: str) -> str:
    """For the words before a number, however they are padded."""
    words = " +".join(map(re.escape, text.split()))
    return (r"\b" if text[0].isalnum() else "") + words + (" *" if text.rstrip()[-1] in ":=" else " +")


def _split_in(text: str) -> str | None:
    return next((word for word in name_of(text).split("_") if word in _SPLITS), None)


def labels_in(line: str) -> Iterator[Label]:
    """In `val loss 0.3 acc 0.9`, the second is `val_acc`, and its regex tells it from a test's `acc`."""
    line = re.sub(r"[ \t]+", " ", line)
    for match in _LABEL.finditer(line):
        text, slot = match["text"], line.count(SLOT, 0, match.end()) - 1
        name = name_of(text)
        earlier = [word for word in re.findall(r"\w+", line[: match.start()]) if _split_in(word)]
        opening = earlier[-1] if earlier and not _split_in(text) else None
        if not opening and not match["fraction"]:
            yield Label(Metric(name, text=text + "{}"), slot)
            continue
        regex = regex_of(text) + (r"\S+ \(" if match["fraction"] else "") + r"(\S+)"
        if opening:
            name, regex = f"{_split_in(opening)}_{name}", rf"\b{opening}\b.*?{regex}"
        yield Label(Metric(name, regex=regex), slot)


def goal_of(labels: Sequence[Label]) -> Label | None:
    """The measure to rank by: one of validation if there is any, a score before a loss, and the last one printed."""

    def merit(label: Label) -> tuple[bool, ...]:
        # A loss that names no split is most often the training's.
        is_held_out = label.is_test or (not label.is_loss and _SPLITS.isdisjoint(label.words))
        return label.is_validation, is_held_out, not label.is_test, not label.is_loss

    return max((label for label in reversed(labels) if label.is_measure), key=merit, default=None)
