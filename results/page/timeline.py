"""When each card, or each host's CPUs, ran which job. Only a job's latest attempt is known."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from labq.model.outcome import Outcome
from labq.model.states import State
from labq.model.text import shorten, spell_seconds
from results.page.charts import Axis, time_axis
from results.view import RunView

MAX_BARS = 1000  # with more, a lane shows how busy it was
MAX_LANES = 64
WIDTH, LEFT, RIGHT = 1100, 170, 1075

CPU, SOME_CARDS = -1, -2  # in place of a card's index

_MAX_STACK = 32  # jobs side by side in a lane
_BINS = 150
_SHADES = 4
_MIN_PAUSE_S = 60
_LANE_HEIGHT, _LANE_GAP = 20, 6


class Span(NamedTuple):
    start: float
    end: float
    job: str
    outcome: Outcome


class Bar(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    kind: str
    tip: str = ""
    job: str = ""


class Lane(NamedTuple):
    label: str
    top: float
    height: float
    bars: list[Bar]


class Timeline(NamedTuple):
    lanes: list[Lane]
    axis: Axis
    height: float
    states: list[State]  # those that have a bar
    pauses: list[float]  # the places of long times without a job, which are left out
    is_shaded: bool
    omitted: int  # lanes


def spans_of(view: RunView, now: float) -> list[Span]:
    """By their starts."""
    spans = []
    for name, outcome in view.outcomes.items():
        if outcome.started and outcome.state is State.RUNNING:
            spans.append(Span(outcome.started, max(now, outcome.started), name, outcome))
        elif outcome.started and outcome.seconds is not None and not outcome.reused_from:
            spans.append(Span(outcome.started, outcome.started + outcome.seconds, name, outcome))
    return sorted(spans, key=lambda span: span.start)


def places_of(outcome: Outcome) -> set[tuple[str, int]]:
    """Each host and card. Of a group across hosts, format 1 has the hosts but not which cards were whose."""
    if outcome.shares:
        return {(share.host, card) for share in outcome.shares for card in share.gpus or (CPU,)}
    hosts = (outcome.host or "").split(" ")
    cards = [CPU] if not outcome.gpus else outcome.gpus if len(hosts) == 1 else [SOME_CARDS]
    return {(host, card) for host in hosts for card in cards}


def spell_place(outcome: Outcome) -> str:
    """As `gpu1 GPU 0,1`, for each host of a group."""
    shares = [(share.host, share.gpus) for share in outcome.shares or ()] or [(outcome.host or "", outcome.gpus)]
    return ", ".join(f"{host} GPU {','.join(map(str, gpus))}" if gpus else host for host, gpus in shares)


def timeline(spans: Sequence[Span]) -> Timeline | None:
    if not spans:
        return None
    spans, pauses = _without_pauses(spans)
    axis = time_axis(max(span.end for span in spans), LEFT, RIGHT, 10)
    by_lane: dict[tuple[str, int], list[Span]] = {}
    for span in spans:
        for key in places_of(span.outcome):
            by_lane.setdefault(key, []).append(span)
    keys = sorted(by_lane)[:MAX_LANES]
    is_shaded = sum(len(by_lane[key]) for key in keys) > MAX_BARS
    lanes, top = [], 0.0
    for host, card in keys:
        own = by_lane[host, card]
        height, bars = (_LANE_HEIGHT, list(_shades(own, axis, top))) if is_shaded else _bars(own, axis, top)
        device = {CPU: "CPU", SOME_CARDS: "GPUs"}.get(card, f"GPU {card}")
        lanes.append(Lane(f"{shorten(host, 18)} {device}".strip(), top, height, bars))
        top += height + _LANE_GAP
    seen = {span.outcome.state for span in spans} & ({State.FAILED} if is_shaded else set(State))
    states = [state for state in State if state in seen]
    return Timeline(lanes, axis, top, states, list(map(axis.place, pauses)), is_shaded, len(by_lane) - len(keys))


def _without_pauses(spans: Sequence[Span]) -> tuple[list[Span], list[float]]:
    """The spans in seconds since the first start, with each idle gap cut out that is longer than all the work.

    Otherwise a resume after some days would shrink every bar to a sliver. Also returns where the cuts are.
    """
    ends = list(accumulate((span.end for span in spans), max))
    gaps = [(span.start, span.start - end) for span, end in zip(spans[1:], ends, strict=False) if span.start > end]
    busy_s = ends[-1] - spans[0].start - sum(length for _, length in gaps)
    cuts = [(at, length) for at, length in gaps if length > max(_MIN_PAUSE_S, busy_s)]
    starts, shifts = [at for at, _ in cuts], list(accumulate((length for _, length in cuts), initial=spans[0].start))
    moved = []
    for start, end, job, outcome in spans:
        shift = shifts[bisect_right(starts, start)]
        moved.append(Span(start - shift, end - shift, job, outcome))
    return moved, [at - shift for at, shift in zip(starts, shifts[1:], strict=True)][:MAX_LANES]


def _bars(spans: Sequence[Span], axis: Axis, top: float) -> tuple[float, list[Bar]]:
    """Jobs that share a card stand one above the other."""
    free_at: list[float] = []
    rows = []
    for span in spans:
        row = next((row for row, at in enumerate(free_at) if at <= span.start + 0.002), len(free_at))  # times are in ms
        if row == _MAX_STACK:
            row = free_at.index(min(free_at))
        free_at[row : row + 1] = [span.end]
        rows.append(row)
    pitch = max(4, min(_LANE_HEIGHT, 36 // len(free_at)))
    bars = []
    for (start, end, job, outcome), row in zip(spans, rows, strict=True):
        x, tip = axis.place(start), f"{shorten(job, 60)}: {outcome.state}, {spell_seconds(end - start)}"
        width = round(max(1, axis.place(end) - x - 1), 1)
        bars.append(Bar(x, top + row * pitch, width, pitch - 1, outcome.state.value, tip, job))
    return pitch * len(free_at), bars


def _shades(spans: Sequence[Span], axis: Axis, top: float) -> Iterator[Bar]:
    """For each slice of time, the share in which the lane had a job, and whether one failed."""
    per_s, width = _BINS / axis.high, (RIGHT - LEFT) / _BINS
    busy, has_failed, covered = [0.0] * _BINS, [False] * _BINS, 0.0
    for span in spans:
        start, end = max(covered, span.start * per_s), span.end * per_s
        last = min(int(end), _BINS - 1)
        if end > start:
            for index in range(int(start), last + 1):
                busy[index] += min(end, index + 1) - max(start, index)
            covered = end
        has_failed[last] |= span.outcome.state is State.FAILED
    shades = [f"shade{max(1, round(share * _SHADES))}" if share > 0 else "" for share in busy]
    for kinds, height in ((shades, _LANE_HEIGHT - 1), (["failed" if each else "" for each in has_failed], 5)):
        index = 0
        for kind, run in groupby(kinds):
            count = len(list(run))
            if kind:
                yield Bar(round(LEFT + index * width, 1), top, round(count * width, 1), height, kind)
            index += count
