"""The top of the page: how the run stands, its headline numbers, and where it came from."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from labq.model.states import State
from labq.model.text import counted, shorten, spell_seconds
from labq.model.values import Value
from results.best import better_incomplete, noise_remark, outdone_remark
from results.counts import verdict_of
from results.kinds.base import Headline, RunKind
from results.page.ranking import Ranking, spell
from results.page.timeline import CPU, Span, places_of

_MAX_SHARED = 60
_METER_ORDER = [*(state for state in State if state.is_final), State.RUNNING, State.QUEUED, State.WAITING]


class Segment(NamedTuple):
    """One state's part of the progress bar."""

    state: State
    jobs: int
    share: float  # in percent


class Overview(NamedTuple):
    title: str
    verdict: str  # or running
    written: str
    origin: str
    remark: str
    shares: list[Segment]
    facts: list[tuple[str, str]]


def overview(kind: RunKind, now: float) -> Overview:
    view = kind.view
    progress, info, counts, planned = view.progress, view.info, view.counts(), kind.planned()
    is_done = progress.done if progress else all(state.is_final for state in counts)
    created = info.created[:16].replace("T", " ")
    origin = f"Submitted by {shorten(info.user, 40)}"
    origin += (f" from {shorten(info.host, 40)}" if info.host else "") + (created and f" on {created}")
    return Overview(
        title=shorten(view.run.path.name, 80),
        verdict=verdict_of(counts) if is_done else "running",
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(now)),
        origin=origin,
        remark=shorten(f"Cancelled: {progress.cancelled}", 300) if progress and progress.cancelled else "",
        shares=segments(counts, planned),
        facts=[(shorten(name, 60), shorten(text, 400)) for name, text in _facts(kind) if text],
    )


def segments(counts: Mapping[State, int], planned: int) -> list[Segment]:
    states = filter(counts.get, _METER_ORDER)
    return [Segment(state, counts[state], round(100 * counts[state] / planned, 2)) for state in states]


def _facts(kind: RunKind) -> list[tuple[str, str]]:
    plan, info = kind.plan, kind.view.info
    facts = [("note", plan.note or ""), ("tags", ", ".join(plan.tags or ()))]
    for stage in list(plan.stages.values())[:20] if kind.compares_points else ():
        what = "command" if stage.command else "trainer" if stage.is_trainer else "function"
        facts.append((f"stage {stage.name}" if len(plan.stages) > 1 else what, stage.command_text))
    facts += [(name, f"harmonic mean of {' and '.join(parts)}") for name, parts in list(plan.harmonic.items())[:20]]
    if search := plan.search:
        pruning = f", pruned at steps {', '.join(map(str, search.prune.rungs[:4]))}, …" if search.prune else ""
        facts.append(("search", search.method + (f", {search.points:,} points" if search.space else "") + pruning))
    if git := info.git:
        facts.append(("git commit", git.commit[:12] + (", with changes" if git.dirty else "")))
    facts.append(("source digest", info.source_digest or ""))
    return [*facts, ("run directory", str(kind.view.run.path))]


def shared_params(params: Mapping[str, Value]) -> list[tuple[str, str]]:
    return [(shorten(name, 60), spell(value, 200)) for name, value in list(params.items())[:_MAX_SHARED]]


def result_tiles(ranking: Ranking) -> list[Headline]:
    """The best point or, in a run of one point, its first metrics."""
    if (best := ranking.best) and ranking.goal:
        figure = ranking.figure(ranking.metric, best.cell)
        label = f"{'Highest' if ranking.goal.maximize else 'Lowest'} {shorten(ranking.metric, 40)}"
        note = ranking.name(best, 140) + ("" if best.is_complete else " (incomplete)")
        if better_incomplete(ranking.summary, ranking.summary.contenders()):
            label += " of the complete points"
        return [Headline(label, figure.text, figure.aside, note)]
    cells = ranking.entries[0].point.rows[-1].cells if len(ranking.entries) == 1 else {}
    figures = ((label, ranking.figure(label, cells.get(label))) for label in ranking.labels)
    return [Headline(shorten(label, 40), each.text, each.aside) for label, each in figures if each.key is not None][:3]


def time_tiles(spans: Sequence[Span]) -> list[Headline]:
    if not spans:
        return []
    lengths = sorted(span.end - span.start for span in spans)
    places = {place for span in spans for place in places_of(span.outcome)}
    hosts, cards = len({host for host, _ in places}), sum(card != CPU for _, card in places)
    where = f"on {counted(cards, 'card')} of {counted(hosts, 'host')}" if cards else f"on {counted(hosts, 'host')}"
    tiles = [Headline("Elapsed", spell_seconds(max(span.end for span in spans) - spans[0].start), note=where)]
    median = f"{spell_seconds(lengths[len(lengths) // 2])} for the median job"
    return [*tiles, Headline("Job time", spell_seconds(sum(lengths)), note=median)] if len(spans) > 1 else tiles


def remark_on_best(ranking: Ranking) -> str:
    """Whether an incomplete point is ahead of the best, and whether the best two can be told apart."""
    if not (best := ranking.best):
        return ""
    plan, ranked = ranking.plan, ranking.summary.contenders()
    has_noise = plan.search or (best.cell and best.cell.std is not None)
    remarks = outdone_remark(plan, ranking.summary, ranked), noise_remark(plan, ranked) if has_noise else None
    return " ".join(shorten(remark, 300) for remark in remarks if remark)
