"""What the page may ask, each with the shape of its arguments."""

from __future__ import annotations

from collections.abc import Callable
from io import IOBase
from typing import Any, BinaryIO, cast

import msgspec

from labq.errors import BadInput
from producers.commands.ui import actions, jobs, machines, paper, runs
from producers.commands.ui.curves import CurveRequest, LiveCurves
from producers.commands.ui.shelf import Shelf
from results.page.encoding import encode


class Questions:
    def __init__(self) -> None:
        self._shelf = Shelf()
        self._known: dict[str, tuple[type, Callable[[Shelf, Any], object]]] = {
            "runs": (runs.Search, runs.listing),
            "head": (runs.OfRun, runs.head),
            "table": (runs.OfRun, runs.table),
            "analysis": (runs.OfRun, runs.analysis),
            "faults": (runs.OfRun, runs.faults),
            "curves": (CurveRequest, LiveCurves().answer),
            "job": (jobs.OfJob, jobs.details),
            "log": (jobs.OfJob, jobs.log),
            "files": (jobs.OfJob, jobs.files),
            "file": (jobs.OfJob, jobs.file),
            "choices": (paper.Shape, paper.choices),
            "paper": (paper.Shape, paper.table),
            "figure": (paper.Shape, paper.figure),
            "machines": (dict, machines.machines),
            "act": (actions.Action, actions.act),
        }

    def answer(self, name: str, arguments: object) -> bytes | BinaryIO:
        """JSON, or an open file. It may take long, and is called in several threads."""
        if name not in self._known:
            raise BadInput("The server does not know this question. Reload the page.")
        shape, function = self._known[name]
        try:
            asked: object = msgspec.convert(arguments, shape)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise BadInput(f"The page's address has something that labq cannot use: {error}.") from None
        try:
            answer = function(self._shelf, asked)
        finally:
            self._shelf.broker.let_go()
        if isinstance(answer, IOBase):
            return cast(BinaryIO, answer)
        return answer if isinstance(answer, bytes) else encode(answer)
