"""The parts of one run's page, as data. A part that fails is named at the top, and leaves the others."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from labq.model.codec import Json
from results.earlier import rerun_refusal
from results.kinds import RunKind
from results.kinds.base import Headline
from results.notices import warnings_of
from results.page import charts, overview, timeline
from results.page.effects import effects, search_history
from results.page.faults import FaultReader, Faults
from results.page.frames import FrameReader
from results.page.ranking import Ranking
from results.page.rows import Rows

T = TypeVar("T")


@dataclass
class Readers:
    """What is kept from one version of a page to the next."""

    faults: FaultReader = field(default_factory=FaultReader)
    frames: FrameReader = field(default_factory=FrameReader)


class Sections:
    """Of a view that does not move meanwhile."""

    def __init__(self, kind: RunKind, readers: Readers, complain: Callable[[str, Exception], None]) -> None:
        self.kind, self.view, self._readers, self._complain = kind, kind.view, readers, complain
        self._missing: dict[str, None] = {}

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking(self.view.plan, self.view.jobs, self.view.results)

    def part(self, name: str, make: Callable[[], T]) -> T | None:
        try:
            return make()
        except Exception as error:
            self._complain(name, error)
            self._missing[name] = None
            return None

    def head(self) -> Json:
        now, (tiles, remarks), compares = time.time(), self._findings, self.kind.compares_points
        top = overview.overview(self.kind, now)
        return top._asdict() | {
            "tiles": [*tiles, *overview.time_tiles(timeline.spans_of(self.view, now))],
            "remarks": list(filter(None, [*remarks, top.remark])),
            "shared": overview.shared_params(self.ranking.shared if compares else self.view.plan.params),
            "note": self.view.plan.note or "",
            "compares": compares,
            "can_rerun": not rerun_refusal(self.view.plan),
            "missing": list(self._missing),
        }

    def table(self, budget_bytes: int) -> Json | None:
        return self.part("table", lambda: Rows(self.view, self.ranking).table(budget_bytes))

    def faults(self) -> Faults | None:
        return self.part("failures", lambda: self._readers.faults.faults(self.view))

    def analysis(self) -> Json:
        parts: Json = {
            "box": (charts.WIDTH, charts.HEIGHT, charts.LEFT, charts.RIGHT, charts.BOTTOM),
            "strip": (timeline.WIDTH, timeline.LEFT),
            "frames": self.part("sample frames", lambda: self._readers.frames.frames(self.kind.whole_chunks())),
            "timeline": self.part("timeline", lambda: timeline.timeline(timeline.spans_of(self.view, time.time()))),
        }
        if self.kind.compares_points:
            parts["search"] = self.part("search's progress", lambda: search_history(self.view, self.ranking))
            parts["effects"] = self.part("parameters", lambda: effects(self.ranking))
        return parts

    @cached_property
    def _findings(self) -> tuple[list[Headline], list[str | None]]:
        tiles = self.part("counts", self.kind.headlines) or []
        remarks: list[str | None] = [*(self.part("warnings", lambda: warnings_of(self.view)) or [])]
        if self.kind.compares_points:
            tiles = [*tiles, *overview.result_tiles(self.ranking)]
            remarks.append(self.part("remark on noise", lambda: overview.remark_on_best(self.ranking)))
        return tiles, remarks
