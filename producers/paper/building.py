"""Making every entry of paper.yaml, in memory. Nothing is written until all have succeeded."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from labq.errors import BadInput
from producers import locate
from producers.config.document import Document, Key, suggest
from producers.paper.config import EntryKeys, FigureKeys, NumberKeys, PaperKeys, TableKeys
from results.analysis.display import NumberStyle
from results.analysis.measurements import Experiment
from results.analysis.pivot import check_labels
from results.paper import numbers
from results.paper.evidence import Evidence, Provenance, holes
from results.rundir import RunDir
from results.tables.pivoted import PaperTable
from results.view import RunView

NUMBERS = "numbers.tex"

_HEADER = "% Written by `labq paper`. Change its config, and not this file.\n"
_OPTION = re.compile(r"(?<![\w-])--([a-z-]+)")
_KEYS = {key for keys in (TableKeys, FigureKeys, NumberKeys) for key in keys.known_keys()}


class Paper:
    """Runs are looked for from the current directory."""

    def __init__(self, document: Document, keys: PaperKeys) -> None:
        self._document, self._keys = document, keys
        self.files: dict[str, bytes] = {}
        self.faults: list[str] = []  # the cells that are not fit to publish
        self.remarks: list[str] = []
        self.views: dict[str, RunView] = {}
        self._run_names: dict[str, str] = {}  # by what was typed
        self._tables: dict[str, PaperTable] = {}
        self._experiments: list[Experiment] = []
        self._read_runs()
        self.provenance = Provenance({name: view.info for name, view in self.views.items()})
        if keys.numbers:
            self.files[NUMBERS] = b""  # so that no table takes the name
        for name, table in keys.tables.items():
            with self._at("tables", name):
                self._add_table(name, table)
        values = {}
        for name, number in keys.numbers.items():
            with self._at("numbers", name):
                values[name] = self._add_number(name, number)
        if values:
            self.files[NUMBERS] = (_HEADER + numbers.macros(values)).encode()
        for name, figure in keys.figures.items():
            with self._at("figures", name):
                self._add_figure(name, figure)
        self._check_shared_labels()

    def _add_table(self, name: str, keys: TableKeys) -> None:
        table = self._tables[name] = PaperTable(self._runs_of(keys), keys.query(self._keys), keys.options())
        parts = {f"{name}.tex" if part == "table" else f"{name}-{part}.tex": part for part in table.parts()}
        for file, part in parts.items():
            self._add_file(file, (_HEADER + table.render("latex", [part])).encode())
        self._account("tables", name, keys, [Evidence.of(table.pivot)], table.pivot.caveats(), files=list(parts))
        self.faults += [f"tables.{name}: {hole}" for hole in holes(table.pivot)]

    def _add_figure(self, name: str, keys: FigureKeys) -> None:
        from results.figures.figure import PaperFigure  # `labq --help` need not wait for NumPy

        figure = PaperFigure(self._runs_of(keys), keys.query(self._keys), keys.options(), among=self.views)
        files = [f"{name}.{keys.format}", f"{name}.csv"]
        self._add_file(files[0], figure.render(keys.format))
        self._add_file(files[1], figure.csv().encode(errors="backslashreplace"))
        drawn = list(dict.fromkeys(panel.metric for panel in figure.chart.panels))
        evidence = replace(Evidence.of(figure.pivot), metrics=drawn)
        self._account("figures", name, keys, [evidence], figure.caveats(), files=files, notes=figure.notes())
        # A curve may lack a job whose result is there, and one of a logged name has no result to look at.
        for panel, line in figure.chart.lines() if not any(evidence.faults()) else ():
            if line.is_incomplete:
                place = " in ".join(filter(None, [line.label, panel.title])) or "its line"
                self.faults.append(f"figures.{name}: {place}: {panel.metric} is incomplete: a job gave no curve.")

    def _add_number(self, name: str, keys: NumberKeys) -> str:
        if keys.table is None:
            number = numbers.from_runs(self._runs_of(keys), keys.query(self._keys), keys.options())
            alike = [table for table in self._tables.values() if number.metric in table.pivot.metrics]
            table = next(filter(number.is_in, alike), alike[0] if alike else None)
        elif table := self._tables.get(keys.table):
            number = numbers.from_table(table, keys.where, keys.metric)
        else:
            raise BadInput(f"there is no such `table`. {suggest(keys.table, self._tables)}")
        if keys.show in numbers.OF_A_TEST and not number.test:
            raise BadInput(
                f"`show: {keys.show}` needs a baseline: `against`, here or in its table, with another value."
            )
        style = NumberStyle([number.entry.cells[number.metric]], keys.digits)
        if table and keys.digits is None:
            style = table.style(number.metric)
        spread = keys.spread or (table.options.spread if table else "std")
        text = number.chosen(keys.chosen) if keys.chosen else number.spell(keys.show, style, spread)
        if text is None:
            why = number.test.untested if number.test and keys.show in numbers.OF_A_TEST else "too few seeds gave one"
            self.faults.append(f"numbers.{name}: it is incomplete: it has no {keys.show} ({why}).")
        remarks = [] if keys.table else number.table.caveats()
        self._account("numbers", name, keys, number.evidence(keys.show), remarks, files=[NUMBERS], latex=text)
        return text or numbers.MISSING

    def _account(
        self, kind: str, name: str, keys: EntryKeys, evidence: Sequence[Evidence], remarks: Sequence[str], **facts: Any
    ) -> None:
        table = evidence[0].table
        check_labels(table.experiment, [*keys.rename, *keys.order])
        self._experiments.append(table.experiment)
        self.provenance.add(kind, name, evidence, **facts)
        self.faults += [f"{kind}.{name}: {fault}" for each in evidence for fault in each.faults()]
        self.remarks += [*(f"{kind}.{name}: {line}" for line in remarks), *table.remarks()]

    def _add_file(self, name: str, content: bytes) -> None:
        if taken := [other for other in self.files if other.lower() == name.lower()]:  # as a co-author's Mac sees it
            raise BadInput(f"its file {name} would replace {taken[0]} of another entry. Choose another name.")
        self.files[name] = content

    def _check_shared_labels(self) -> None:
        """Each need only concern one entry."""
        keys = self._keys
        labels: list[tuple[Key, str]] = [(["rename", name], name) for name in keys.rename]
        for key, name in (*labels, *((["order"], name) for name in keys.order)):
            errors = []
            for experiment in self._experiments:
                try:
                    check_labels(experiment, [name])
                    break
                except BadInput as error:
                    errors.append(error)
            else:
                raise self._document.error(key, str(errors[0]))

    def _read_runs(self) -> None:
        """Each once, so that all entries show a live run at the same moment."""
        keys = self._keys
        found: dict[str, RunDir] = {}
        asking: list[tuple[Key, list[str]]] = [([], keys.runs)]
        for kind in ("tables", "figures", "numbers"):
            asking += [([kind, name], entry.runs) for name, entry in getattr(keys, kind).items()]
        for key, texts in asking:
            with self._at(*key, "runs"):
                found |= {text: _find_run(text) for text in texts if text not in found}
        paths = {text: run.path.resolve() for text, run in found.items()}
        counts = Counter(path.name for path in set(paths.values()))
        for text, path in paths.items():
            name = self._run_names[text] = path.name if counts[path.name] == 1 else os.path.relpath(path)
            if name not in self.views:
                self.views[name] = locate.view_of(found[text])
                self.views[name].refresh()

    def _runs_of(self, keys: EntryKeys) -> dict[str, RunView]:
        if not (texts := keys.runs or self._keys.runs):
            raise BadInput("it has no runs. List them under `runs`, here or at the top.")
        return {name: self.views[name] for name in map(self._run_names.__getitem__, texts)}

    @contextmanager
    def _at(self, *key: str | int) -> Iterator[None]:
        """Give an error its line, and have it speak of keys where a command has options."""
        try:
            yield
        except BadInput as error:
            raise self._document.error(key, _OPTION.sub(_as_key, str(error))) from None


def _as_key(option: re.Match[str]) -> str:
    key = option[1].replace("-", "_")
    return f"`{key}`" if key in _KEYS else option[0]


def _find_run(text: str) -> RunDir:
    """As a command finds it. `../runs/sweep` is also the latest of that name under that root."""
    path = Path(text)
    if len(path.parts) == 1 or path.is_dir():
        return locate.find_run(text)
    return locate.find_run(path.name, [Path(os.path.abspath(path.parent))])
