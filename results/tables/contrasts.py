"""Differences between means as a table, with their intervals and tests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from labq.model.text import counted
from results.analysis.differences import Contrast
from results.analysis.display import NumberStyle
from results.analysis.pivot import Entry
from results.analysis.statistics import SPREADS, Difference
from results.tables.cells import short, spell_count
from results.tables.markup import DIFFERS, Figure, Sheet

_FEW_SEEDS = 3
_TITLES = ("difference", "95% interval", "p", "p (Holm)", "seeds")


def contrast_sheet(
    contrasts: Sequence[Contrast],
    names: Callable[[Contrast], list[str]],
    stub: Sequence[str],
    sides: tuple[str, str],
    digits: int | None,
    *,
    shows_means: bool = False,
) -> Sheet[Figure | None]:
    styles = {
        metric: NumberStyle((entry.cells.get(metric) for each in contrasts if (entry := each.entry)), digits)
        for metric in {each.metric for each in contrasts}
    }
    rows = []
    for each in contrasts:
        style = styles[each.metric]
        means = [_mean(entry, each.metric, style) for entry in (each.entry, each.baseline) if shows_means]
        rows.append((list(map(short, names(each))), [*means, *_figures(each.result, style)]))
    notes = [f"The difference is {' less '.join(map(short, sides))}.", f"{DIFFERS}: significant at the 5% level."]
    notes += ["The intervals are not corrected."] if contrasts[1:] else []
    if any(figure and len(figure.numbers) == 2 for _, figures in rows for figure in figures):
        notes.insert(0, f"Mean ± {SPREADS['std']} over seeds.")
    columns = [("", short(title)) for title in (*(sides if shows_means else ()), *_TITLES)]
    return Sheet(list(map(short, stub)), columns, rows, [*notes, *notes_on_tests(contrasts)], is_one_piece=True)


def notes_on_tests(contrasts: Sequence[Contrast]) -> list[str]:
    """Which test it was, and in words where there could be none or it could show little."""
    results, notes = [each.result for each in contrasts], []
    if tested := [each for each in results if each.p is not None]:
        test = "Paired t-test by seed" if tested[0].test == "paired" else "Welch's t-test"
        notes.append(test + (f", with Holm's correction for {len(tested):,} comparisons." if tested[1:] else "."))
    if weak := [each.n for each in tested if each.n <= _FEW_SEEDS and not each.is_significant]:
        notes.append(f"{min(weak)} seeds are too few to show any but a large difference.")
    reasons = Counter(each.untested for each in results if each.untested)
    return [*notes, *(f"No test for {counted(count, 'comparison')}: {why}." for why, count in reasons.items())]


def spell_p(p: float) -> str:
    return f"{p:.3f}" if p >= 0.001 else f"{p:.0e}"


def spell_difference(number: float, style: NumberStyle) -> str:
    is_plain = style.decimals and abs(number) >= 10**-style.decimals
    return f"{number:+.{style.decimals}f}" if is_plain else f"{number:+.3g}"


def _mean(entry: Entry | None, metric: str, style: NumberStyle) -> Figure | None:
    if not entry or not (cell := entry.cells.get(metric)):
        return None
    return Figure([] if cell.mean is None else style.spell(cell.mean, cell.std), count=spell_count(cell))


def _figures(result: Difference, style: NumberStyle) -> list[Figure | None]:
    signed = partial(spell_difference, style=style)
    figures: list[Figure | None] = [Figure([] if result.difference is None else [signed(result.difference)])]
    if result.low is None or result.high is None or result.p is None or result.p_adjusted is None:
        figures += [Figure([])] * 3
    else:
        figures += [Figure([f"{signed(result.low)} to {signed(result.high)}"]), Figure([spell_p(result.p)])]
        figures.append(Figure([spell_p(result.p_adjusted)], marks=DIFFERS if result.is_significant else ""))
    return [*figures, Figure([str(result.n)])]
