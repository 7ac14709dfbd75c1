"""A chart as PDF, SVG or PNG. Nothing here computes a number that is shown."""

from __future__ import annotations

import io
import itertools
import math
import threading
import warnings
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from labq.errors import BadInput
from labq.model.text import shorten
from results.figures.chart import Chart, Line, Panel
from results.figures.curves import Numbers
from results.figures.labels import FONT, inches, lacking, wrapped
from results.figures.options import FigureOptions
from results.figures.styles import Style

_SIZE, _SMALL = 8, 7  # points
_SETTINGS: dict[Any, Any] = {
    "font.family": FONT,
    "font.size": _SIZE,
    "axes.titlesize": _SIZE,
    "axes.titlepad": 4,
    "axes.labelpad": 2,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 5),
    "grid.color": "0.92",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "lines.markeredgewidth": 0.7,
    "legend.fontsize": _SMALL,
    "legend.frameon": False,
    "legend.borderpad": 0,
    "legend.borderaxespad": 0.3,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 2.4,
    "legend.handletextpad": 0.5,
    "legend.labelspacing": 0.3,
    **{
        f"{axis}tick.{key}": value
        for axis in "xy"
        for key, value in {"labelsize": _SMALL, "major.size": 2.5, "major.width": 0.6, "major.pad": 2}.items()
    },
    "pdf.fonttype": 42,  # TrueType; conferences refuse the default, Type 3
    "svg.hashsalt": "labq",  # or its ids are random
}
_METADATA: dict[str, dict[str, Any]] = {
    "pdf": {"Creator": "labq", "Producer": None, "CreationDate": None},
    "svg": {"Creator": "labq", "Date": None},
    "png": {"Software": "labq"},
}
_HANDLE_INCHES = 4.1 * _SMALL / 72  # a legend's sample, with the gaps on both sides of its label
_ROW_INCHES = 1.5 * _SMALL / 72
_LARGEST = 1e150  # Matplotlib's arithmetic overflows near the largest float
_DOTTED = (1, 1.3)
_settings_lock = threading.Lock()  # Matplotlib's settings are global


def render(chart: Chart, options: FigureOptions, form: str) -> bytes:
    """Raises UserWarning if the figure is too small for its labels."""
    file = io.BytesIO()
    with _settings_lock, mpl.rc_context(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # as of a log axis with nothing on it, which the caveats tell
        warnings.filterwarnings("error", "constrained_layout not applied")
        mpl.rcdefaults()
        mpl.rcParams.update(_SETTINGS)
        draw(chart, options).savefig(file, format=form, dpi=300, metadata=_METADATA[form])
    return file.getvalue()


def missing_glyphs(chart: Chart) -> str:
    titles = (text for panel in chart.panels for text in (panel.title, panel.y_label))
    return lacking("".join([chart.x_label, *chart.legend.values(), *chart.ticks.values(), *titles]))


def draw(chart: Chart, options: FigureOptions) -> Figure:
    panels, width = chart.panels, options.width
    across = _panels_across(chart, width)
    down, panel_width = math.ceil(len(panels) / across), width / across
    panel_height = min(max(0.62 * panel_width, 1.2), 2.4)
    figure = Figure(layout="constrained")
    figure.get_layout_engine().set(w_pad=0.03, h_pad=0.03, wspace=0.03, hspace=0.03)  # type: ignore[union-attr, call-arg]
    titles = [wrapped(panel.title, panel_width - 0.4, _SIZE) for panel in panels]
    text_rows = down * max(len(title.splitlines()) for title in titles) + _add_legend(figure, chart, width)
    if key := wrapped(_key(chart), width - 0.1, _SMALL - 1):
        figure.supxlabel(key, x=0.01, ha="left", fontsize=_SMALL - 1, color="0.3")
    firsts: dict[str, Axes] = {}
    slant = 0.0
    for index, (panel, title) in enumerate(zip(panels, titles, strict=True)):
        axes = figure.add_subplot(down, across, index + 1, sharey=firsts.get(panel.metric) if options.share_y else None)
        is_first = firsts.setdefault(panel.metric, axes) is axes
        axes.set_title(title)
        if is_first or index % across == 0:
            axes.set_ylabel(wrapped(panel.y_label, panel_height - 0.1, _SIZE))
        if index + across >= len(panels):
            axes.set_xlabel(wrapped(chart.x_label, panel_width - 0.3, _SIZE))
        slant = _set_x_axis(axes, chart, panel_width - 0.45)
        axes.set_yscale("log" if options.log_y else "linear")
        _draw_panel(axes, chart, panel)
    for axes in figure.axes:  # last, since a limit ends the scaling of all the panels that share it
        axes.set_xlim(*options.x_limits)
        axes.set_ylim(*options.y_limits)
        for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
            if axis.get_inverted():
                raise BadInput(f"All that a panel has lies outside --{name}lim. Widen it, or give both of its ends.")
        _set_y_ticks(axes)
    height = down * (panel_height + slant) + (text_rows + len(key.splitlines())) * _ROW_INCHES + 0.1
    figure.set_size_inches(width, options.height or round(height, 2))
    return figure


def _panels_across(chart: Chart, width: float) -> int:
    """A row for each metric if that fits, or else rows that are about equally full."""
    count, metrics = len(chart.panels), len({panel.metric for panel in chart.panels})
    row = count // metrics if count > metrics else count
    if row <= width / 1.05:
        return row
    return math.ceil(row / math.ceil(row / max(1, int(width / 1.5))))


def _add_legend(figure: Figure, chart: Chart, width: float) -> int:
    """Above the panels, in as many columns as fit. Returns its lines of text."""
    labels, handles = [], []
    for number, label in chart.legend.items():
        if label:
            own = [line for _, line in chart.lines() if line.style == number]
            marks = "*" if any(line.is_incomplete for line in own) else ""
            marks += "†" if any(line.mixed for line in own) else ""
            labels.append(wrapped(f"{label} {marks}", width - _HANDLE_INCHES, _SMALL))
            handles.append(Line2D([], [], **_look(Style.numbered(number), chart)))
    if not labels:
        return 0
    widths = np.array([inches(label, _SMALL) + _HANDLE_INCHES for label in labels])
    counts = range(1, len(labels) + 1)
    most = max((n for n in counts if sum(each.max() for each in np.array_split(widths, n)) <= width), default=1)
    rows = math.ceil(len(labels) / most)
    fitting = (n for n in counts if math.ceil(len(labels) / n) == rows)
    columns = next(n for n in fitting if n == most or sum(each.max() for each in np.array_split(widths, n)) <= width)
    legend = figure.legend(handles, ["label"] * len(labels), loc="outside upper center", ncols=columns)
    for text, label in zip(legend.get_texts(), labels, strict=True):  # as an argument, a leading _ could hide it
        text.set_text(label)
    return rows + sum(label.count("\n") for label in labels)


def _key(chart: Chart) -> str:
    """What the marks mean, for those that the figure has."""
    lines, is_named = [line for _, line in chart.lines()], any(chart.legend.values())
    meanings = {
        "* incomplete" if is_named else "incomplete": any(line.is_incomplete for line in lines),
        "† mixed code" if is_named else "mixed code": any(line.mixed for line in lines),
        "hollow: seeds missing": chart.has_parameter and any(line.is_incomplete for line in lines),
        "dotted: fewer seeds": not chart.has_parameter and any(line.curve.has_fewer for line in lines),
        "\N{MULTIPLICATION SIGN} NaN or infinite": any(line.curve.is_undefined.any() for line in lines),
    }
    return ";  ".join(text.replace(" ", "\N{NO-BREAK SPACE}") for text, is_used in meanings.items() if is_used)


def _set_x_axis(axes: Axes, chart: Chart, room: float) -> float:
    """Returns the further inches of height that its labels take, if they have to slant."""
    scale, places = chart.x_scale, list(chart.ticks)
    if scale == "symlog":
        axes.set_xscale(scale, linthresh=min((abs(x) for x in places if x), default=1), linscale=0.9)
    elif scale == "log":
        axes.set_xscale(scale, nonpositive="mask")
    elif scale == "linear":
        is_whole = all(x.is_integer() for x in places)
        axes.xaxis.set_major_locator(
            ticker.MaxNLocator(max(2, int(room / 0.28)), steps=[1, 2, 5, 10], integer=is_whole)
        )
        if not chart.has_parameter:
            axes.xaxis.set_major_formatter(lambda x, _: _short(x))
    if not places:
        return 0.0
    labels = [wrapped(shorten(text, 40), max(0.9, room / len(places) - 0.1), _SMALL) for text in chart.ticks.values()]
    widths = np.array([inches(label, _SMALL) for label in labels])
    spots = axes.xaxis.get_transform().transform(np.array(places))
    span = len(places) if scale == "categories" else 1.1 * np.ptp(spots)
    gaps = np.diff(spots) * room / (span or 1)
    do_fit = bool((gaps >= (widths[1:] + widths[:-1]) / 2 + 0.03).all())
    if scale != "categories" and not do_fit and (len(places) > 8 or gaps.min() < 0.14):
        return 0.0
    slanted: dict[str, Any] = {} if do_fit else {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(places, labels, **slanted)
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    if scale == "categories":
        axes.set_xlim(-0.5, len(places) - 0.5)
        axes.grid(visible=False, axis="x")
    return 0.0 if do_fit else 0.7 * float(widths.max())


def _set_y_ticks(axes: Axes) -> None:
    """Round numbers, also on a log axis that spans too little for powers of ten."""
    low, high = axes.get_ylim()
    if axes.get_yscale() == "linear" or high < 10 * low:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10], min_n_ticks=3))
        axes.yaxis.set_major_formatter(ticker.ScalarFormatter())
        axes.yaxis.set_minor_locator(ticker.NullLocator())


def _short(step: float) -> str:
    """As 20k or 1.5M."""
    size, suffix = next((each for each in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if abs(step) >= each[0]), (1, ""))
    return f"{step / size:.10g}{suffix}"


def _look(style: Style, chart: Chart) -> dict[str, Any]:
    pattern = "none" if chart.x_scale == "categories" else (0, style.dashes) if style.dashes else "-"
    return {"color": style.color, "marker": style.marker, "linestyle": pattern}


def _draw_panel(axes: Axes, chart: Chart, panel: Panel) -> None:
    order = list(chart.legend)
    for line in panel.lines:
        share = (order.index(line.style) + 0.5) / len(order)  # keeps the lines' markers apart
        (_draw_points if chart.has_parameter else _draw_curve)(axes, chart, line, share)
    if not any(np.isfinite(line.curve.mean).any() for line in panel.lines):
        axes.text(0.5, 0.5, "no numbers", transform=axes.transAxes, ha="center", color="0.4", fontsize=_SMALL)
        axes.tick_params(labelleft=False, labelbottom=chart.has_parameter)


def _draw_curve(axes: Axes, chart: Chart, line: Line, share: float) -> None:
    curve, look = line.curve, _look(Style.numbered(line.style), chart)
    x, n, color = curve.x, curve.n, look["color"]
    if not len(x):
        return
    mean, low, high = _heights(axes, line)
    axes.fill_between(x, low, high, color=color, alpha=0.18, linewidth=0)
    is_full, is_drawn = n == n.max(), np.isfinite(mean)
    spots = np.nan_to_num(axes.xaxis.get_transform().transform(x), nan=-np.inf, neginf=-np.inf)
    start = spots[np.isfinite(spots).argmax()]
    marked = np.searchsorted(spots, start + (np.arange(4) + share) / 4 * (spots[-1] - start)).clip(max=len(x) - 1)
    alone = np.flatnonzero(is_drawn & ~_beside(is_drawn))
    axes.plot(x, np.where(is_full, mean, np.nan), color=color, linestyle=look["linestyle"])
    if not is_full.all():
        fewer = np.where(~is_full | _beside(~is_full), mean, np.nan)
        axes.plot(x, fewer, color=color, linestyle=(0, _DOTTED))
        change = np.diff(n)
        ends = np.concatenate([np.flatnonzero(change < 0), np.flatnonzero(change > 0) + 1])
        axes.plot(x[ends], mean[ends], "|", color=color, markersize=5)
    shown = np.union1d(marked, alone)
    axes.plot(x[shown], mean[shown], look["marker"], color=color, markersize=4, mec="white", mew=0.4)
    undefined = curve.is_undefined
    _mark_undefined(axes, x[undefined & ~np.r_[False, undefined[:-1]]], color)
    axes.update_datalim([(x[0], 1), (x[-1], 1)], updatey=False)


def _draw_points(axes: Axes, chart: Chart, line: Line, share: float) -> None:
    curve, look = line.curve, _look(Style.numbered(line.style), chart)
    x, color, (mean, low, high) = curve.x, look["color"], _heights(axes, line)
    for index in np.flatnonzero(np.isnan(x) & np.isfinite(mean)):
        axes.axhline(mean[index], color=color, marker=look["marker"], dashes=Style.numbered(line.style).dashes)
        if np.isfinite(high[index]):
            axes.axhspan(low[index], high[index], color=color, alpha=0.12, linewidth=0)
    if chart.x_scale == "categories":
        x = x + (share - 0.5) * 0.6
    else:
        axes.fill_between(x, low, high, color=color, alpha=0.18, linewidth=0)
    has_band = np.isfinite(high) & np.isfinite(x)
    barred = has_band if chart.x_scale == "categories" else has_band & ~_beside(has_band)
    axes.vlines(x[barred], low[barred], high[barred], color=color, linewidth=0.8)
    axes.plot(x, mean, **look)
    short = curve.n < np.array([point.n_planned for point in line.points])
    axes.plot(x[short], mean[short], look["marker"], color=color, markerfacecolor="white", markersize=4)
    _mark_undefined(axes, x[curve.is_undefined], color)
    axes.update_datalim(list(zip(chart.ticks, itertools.repeat(1))), updatey=False)


def _heights(axes: Axes, line: Line) -> tuple[Numbers, Numbers, Numbers]:
    """The mean and the band. On a log axis, a band that reaches zero ends well below the lowest mean."""
    curve = line.curve
    mean, low, high = (np.clip(each, -_LARGEST, _LARGEST) for each in (curve.mean, curve.low, curve.high))
    if axes.get_yscale() == "log":
        mean, low, high = (np.where(curve.mean > 0, each, np.nan) for each in (mean, low, high))
        low = np.maximum(low, np.nanmin(mean, initial=np.inf) / 10)
    return mean, low, high


def _mark_undefined(axes: Axes, x: Numbers, color: str) -> None:
    """At the top of the panel, since they have no height."""
    if len(x):
        place = axes.get_xaxis_transform()
        axes.add_artist(Line2D(x, np.full(len(x), 0.97), transform=place, marker="x", ls="none", color=color, ms=4))


def _beside(flags: Any) -> Any:
    """Whether a neighbour is set."""
    return np.r_[False, flags[:-1]] | np.r_[flags[1:], False]
