"""Which new stage an old one is, and whether it still does the same work for a job that lacks the new parameters."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet

from labq.model.commands import PLACEHOLDER, placeholders
from labq.model.paths import portable, resolved
from labq.model.spec import MAIN_STAGE, Plan, Stage
from labq.model.values import Value, type_scalar

_WORD = re.compile(r"(?:\{[\w./-]+\}|[^\s,{}'])+")
_OWN = {"out", "source", "config", "args"}  # placeholders that pass no parameter of their own


class StageChanges:
    def __init__(self, old: Plan, new: Plan, assumed: Mapping[str, Value], *, is_live: bool) -> None:
        self._old, self._new, self._assumed = old, new, assumed
        self._known: dict[object, list[str]] = {}
        self.names = {name: name for name in old.stages if name in new.stages}  # from old to new
        has_common = bool(self.names)
        if has_common and is_live:  # its stages cannot be renamed, but one may go while another comes
            return
        for name in (name for name in old.stages if name not in new.stages):
            free = [each for each in new.stages if each not in old.stages and each not in self.names.values()]
            same = [each for each in free if not self.between(name, each, frozenset(_parameters_in(old.stages[name])))]
            if found := same or ([] if has_common else free):
                self.names[name] = found[0]

    def between(self, old: str, new: str, has: frozenset[str]) -> list[str]:
        """The differences, for a job that has these parameters. That the stage now passes others too is none."""
        if (key := (old, new, has)) not in self._known:
            before = self._work(self._old.stages[old], self.names, has)
            after = self._work(stage := self._new.stages[new], {}, has | self._assumed.keys())
            lacking, prefix = _parameters_in(stage) - has, "" if new == MAIN_STAGE else f"stages.{new}."
            self._known[key] = [
                line
                for part in before | after
                if not self._only_gains(before.get(part, ""), after.get(part, ""), lacking)
                for line in difference(part if "." in part else prefix + part, before.get(part), after.get(part))
            ]
        return self._known[key]

    def _work(self, stage: Stage, stages: Mapping[str, str], has: AbstractSet[str]) -> dict[str, str]:
        plan, words = self._old, stage.command or []
        for former in plan.former_sources if plan.dept else ():  # its config may still name the data where that lay
            words = [resolved(portable(word, former), plan.source) for word in words]
        parts, defaults = (stage.template.parts, stage.template.defaults or {}) if stage.template else ([], {})
        marks = {name: text for name, text in defaults.items() if name not in has}
        work = {
            "command": shlex.join(words).replace("'{", "{").replace("}'", "}"),
            "function": stage.function or "",
            "args_style": stage.args_style,
            "template": "".join(marks.get(it, f"{{{it}}}") if index % 2 else it for index, it in enumerate(parts)),
            "after": stages.get(stage.after or "", stage.after or ""),
            **{f"env.{name}": text for name, text in stage.env.items()},
        }
        outs = {f"{before}.out": f"{{{after}.out}}" for before, after in stages.items()}
        return {key: PLACEHOLDER.sub(lambda it: outs.get(it["name"], it[0]), text) for key, text in work.items()}

    def _only_gains(self, before: str, after: str, lacking: AbstractSet[str]) -> bool:
        """Whether each word that passes a new parameter is an addition, or stands where its assumed value stood."""
        if before == after or lacking.isdisjoint(placeholders(after)):
            return before == after
        old, new = _WORD.findall(before), _WORD.findall(after)
        values = {name: str(value) for name, value in self._assumed.items() if name in lacking}
        reached: list[set[int]] = [{0}]  # for each count of new words, the counts of old ones that they can stand for
        for index, word in enumerate(new):
            is_gained = not lacking.isdisjoint(placeholders(word))
            filled = PLACEHOLDER.sub(lambda it: values.get(it["name"], it[0]), word)
            here = {n + 1 for n in reached[index] if n < len(old) and _is_same(old[n], filled, is_value=is_gained)}
            if is_gained:
                here = here.union(*reached[_first_label(new, index) :])
            reached.append(here)
        return len(old) in reached[-1]


def _first_label(words: Sequence[str], index: int) -> int:
    """Where the words begin that only name the value at `index`: a flag, or the keys above it in a file."""
    if index and words[index].startswith("{") and re.fullmatch(r"--?[^=\d{][^={]*", words[index - 1]):
        return index - 1
    while index and words[index - 1].endswith(":"):
        index -= 1
    return index


def _is_same(old: str, new: str, *, is_value: bool) -> bool:
    if old == new or not is_value:
        return old == new
    (old_key, _, old_value), (new_key, _, new_value) = old.rpartition("="), new.rpartition("=")
    return old_key == new_key and type_scalar(old_value.strip('"')) == type_scalar(new_value)


def _names_in(stage: Stage) -> set[str]:
    words = [*(stage.command or ()), *stage.env.values(), *(stage.checkpoint.args if stage.checkpoint else ())]
    in_file = stage.template.parts[1::2] if stage.template else ()
    return {*(name for word in words for name in placeholders(word)), *in_file}


def _parameters_in(stage: Stage) -> set[str]:
    return {name for name in _names_in(stage) - _OWN if not name.endswith(".out")}


def names_used(stage: Stage, names: set[str]) -> set[str]:
    """Those of these parameters that a stage is given."""
    named = _names_in(stage)
    is_given_all = not stage.command or "args" in named or stage.args_style not in ("space", "equals", "hydra")
    return names if is_given_all else names & named


def difference(key: str, before: str | None, after: str | None) -> Iterator[str]:
    if before != after:
        yield f"{key}:"
        old, new = ((text or "(none)").splitlines() for text in (before, after))
        lines = difflib.unified_diff(old, new, n=0, lineterm="")
        yield from (f"  {line[0]} {line[1:300]}" for line in list(lines)[2:] if line[0] != "@")
