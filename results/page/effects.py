"""What the parameters did: the goal against each of them, and a search's progress and importances."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from labq.model.states import State
from labq.model.text import shorten
from results.analysis.aggregate import identity
from results.page import charts
from results.page.charts import Axis, Chart, Dot, Line, is_drawable, sample_evenly
from results.page.ranking import Entry, Ranking, spell
from results.search.history import importances, progress
from results.view import RunView

MAX_PANELS = 12
MAX_DOTS = 240  # in a chart: the best third, and the rest evenly by rank
MAX_BANDS = 10
MAX_WEIGHED = 500  # points that importances are computed from

_MAX_NUMERIC_BANDS = 6


class Effects(NamedTuple):
    charts: list[Chart]
    shown: int
    scored: int
    has_spread: bool
    has_incomplete: bool
    has_scoreless: bool


class SearchHistory(NamedTuple):
    chart: Chart | None
    shares: list[tuple[str, float]]


class _Score(NamedTuple):
    entry: Entry
    mean: float
    std: float


def effects(ranking: Ranking) -> Effects | None:
    scores, scoreless = [], []
    for entry in ranking.entries:
        if (cell := entry.cell) and cell.mean is not None and is_drawable(cell.mean):
            scores.append(_Score(entry, cell.mean, cell.std if cell.std and is_drawable(cell.std) else 0))
        elif (cell and cell.mean is not None) or ranking.states(entry).keys() & {State.PRUNED, State.FAILED}:
            scoreless.append(entry)
    if not scores or not ranking.varied:
        return None
    top = MAX_DOTS // 3
    shown = scores[:top] + sample_evenly(scores[top:], MAX_DOTS - top)
    scoreless = sample_evenly(scoreless, MAX_DOTS)
    means = [score.mean for score in shown]
    is_log = charts.fits_log(means)
    ends = (score.mean + sign * score.std for score in shown for sign in (-1, 1))
    y = charts.y_axis([*means, *(end for end in ends if not is_log or end > min(means) / 2)], is_log)
    panels = [_panel(ranking, name, shown, scoreless, y) for name in ranking.varied[:MAX_PANELS]]
    has_spread, has_incomplete = any(s.std for s in shown), not all(s.entry.is_complete for s in shown)
    return Effects(panels, len(shown), len(scores), has_spread, has_incomplete, bool(scoreless))


def _panel(ranking: Ranking, name: str, scores: Sequence[_Score], scoreless: Sequence[Entry], y: Axis) -> Chart:
    x, places, x_title = _lay_out(ranking, name, [*(score.entry for score in scores), *scoreless])
    chart = Chart(f"{shorten(ranking.metric, 30)} by {shorten(name, 30)}", x_title, x, y)
    for (entry, mean, std), place in zip(scores, places, strict=False):
        if place is not None:
            figure = ranking.figure(ranking.metric, entry.cell)
            tip = f"{f'#{entry.rank}: ' if entry.rank else ''}{figure.text} {figure.aside}".rstrip()
            tip += f" at {spell(entry.point.params.get(name), 20)}"
            kind = ("best" if entry is ranking.best else "plain") + ("" if entry.is_complete else " hollow")
            spread = (y.place(mean - std), y.place(mean + std)) if std else None
            chart.dots.append(Dot(place, y.place(mean), kind, tip, spread, entry.id))
    chart.dots.reverse()  # the best on top
    if marked := [place for place in places[len(scores) :] if place is not None]:
        chart.lines.append(_rug(marked))
    return chart


def _rug(places: Iterable[float]) -> Line:
    """A short mark on the x axis for each point that has no score."""
    return Line("".join(f"M{place:g} {charts.BOTTOM}v-6" for place in places), "rug")


def _lay_out(ranking: Ranking, name: str, entries: Sequence[Entry]) -> tuple[Axis, list[float | None], str]:
    """A parameter's axis, each point's place on it, and its title."""
    values, title = [entry.point.params.get(name) for entry in entries], shorten(name, 30)
    members: dict[Hashable, list[int]] = {}
    for index, value in enumerate(values):
        members.setdefault(identity(value), []).append(index)
    numbers = [value.data for value in values if value and is_drawable(value.data)]
    is_numeric = len(numbers) == len(values)
    dimension = ranking.plan.search.space.get(name) if ranking.plan.search else None
    is_continuous = dimension is not None and dimension.kind not in ("choice", "int")
    if is_numeric and (is_continuous or len(members) > _MAX_NUMERIC_BANDS):
        is_log = dimension.kind.startswith("log") if dimension and is_continuous else charts.fits_log(set(numbers))
        axis = charts.x_axis(numbers, is_log)
        return axis, list(map(axis.place, numbers)), f"{title} (log scale)" if axis.is_log else title
    groups = list(members.values())[:MAX_BANDS]
    groups.sort(key=lambda group: numbers[group[0]] if is_numeric else str(values[group[0]]))
    axis = charts.band_axis([str(values[group[0]] or "(none)") for group in groups])
    places: list[float | None] = [None] * len(values)
    for band, group in enumerate(groups):
        gap = min(0.6 / len(group), 0.035 * len(groups))  # side by side, so that no whisker hides another
        for order, index in enumerate(group):
            places[index] = axis.place(band + (order - (len(group) - 1) / 2) * gap)
    return axis, places, title if len(groups) == len(members) else f"{title} (the first {len(groups)} by rank)"


def search_history(view: RunView, ranking: Ranking) -> SearchHistory | None:
    if not view.plan.search or not ranking.goal:
        return None
    weighed = [job for entry in sample_evenly(ranking.entries, MAX_WEIGHED) for job in entry.point.jobs]
    shares = importances(view.run, view.plan, weighed, view.results)
    chart = _progress_chart(view, ranking)
    bars = [(shorten(name, 40), share) for name, share in shares.items()][:MAX_PANELS]
    return SearchHistory(chart, bars) if chart or bars else None


def _progress_chart(view: RunView, ranking: Ranking) -> Chart | None:
    series = progress(ranking.summary, view.results)
    scored = [(each.elapsed_s, each.score) for each in series if each.score is not None and is_drawable(each.score)]
    if not scored:
        return None
    records: list[tuple[float, float]] = []
    for each in series:
        if each.best is not None and (not records or each.best != records[-1][1]):
            records.append((each.elapsed_s, each.best))
    records, numbers = sample_evenly(records, MAX_DOTS), [score for _, score in scored]
    x, y = charts.time_axis(series[-1].elapsed_s * 1.03), charts.y_axis(numbers, charts.fits_log(numbers))
    chart = Chart(f"Best {shorten(ranking.metric, 30)} so far", "since the first job started", x, y)
    untils = [*(at for at, _ in records[1:]), series[-1].elapsed_s]
    stairs = ((at, best) for (since, best), until in zip(records, untils, strict=True) for at in (since, until))
    chart.lines.append(Line(chart.path(stairs), "record"))
    scoreless = sample_evenly([each.elapsed_s for each in series if each.score is None], MAX_DOTS)
    chart.lines.append(_rug(map(x.place, scoreless)))
    for at, score in sample_evenly(scored, MAX_DOTS):
        chart.dots.append(Dot(x.place(at), y.place(score), "plain", f"{score:.6g}"))
    if is_drawable((last := records[-1])[1]):
        chart.dots.append(Dot(x.place(last[0]), y.place(last[1]), "best", f"{last[1]:.6g}"))
    return chart
