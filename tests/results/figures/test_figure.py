import csv
import io
import math
import re
from dataclasses import replace

import matplotlib as mpl
import pytest

from labq.errors import BadInput
from labq.model.outcome import Outcome
from labq.model.spec import Metric
from labq.model.states import State
from results.analysis.query import Condition, Query
from results.figures import drawing
from results.figures.figure import FigureOptions, PaperFigure
from tests.results.page.pages import HOSTILE, log, view_of
from tests.results.sweeps import Sweep


def runs(root, *sweeps):
    """Each job logs `acc` from 0 up to its result, or to 1."""
    views = [view_of(root, sweep) for sweep in sweeps]
    for view in views:
        view.code_of = sweeps[0].code_of
        for job in view.jobs:
            if view.outcome(job).attempts:
                log(view, job.name, [(0, {"acc": 0}), (10, {"acc": view.outcome(job).metrics.get("acc", 1)})])
    return {view.run.path.name: view for view in views}


def methods(*names):
    sweep = Sweep()
    for name in names:
        sweep.add({"method": name}, [1, 3])
    return sweep


def tuned():
    sweep = Sweep()
    for dataset in ("wine", "iris"):
        for method, gain in (("erm", 0), ("ours", 10)):
            for lr, score in ((0.1, 1), (0.001, 2), (0.01, 5)):
                sweep.add({"method": method, "lr": lr}, [gain + score, gain + score + 2], dataset)
    return sweep


def figure(views, query=None, among=None, **options):
    return PaperFigure(views, query or Query(), FigureOptions(**options), among)


def rows(made):
    return list(csv.DictReader(io.StringIO(made.csv())))


def texts(made):
    """As Matplotlib sets them."""
    with mpl.rc_context({"svg.fonttype": "none"}):
        drawing.draw(made.chart, made.options).savefig(file := io.StringIO(), format="svg")
    return re.findall(r">([^<]*)</text>", file.getvalue())


def test_datasets_become_panels_and_each_line_is_its_selected_point(tmp_path):
    made = figure(runs(tmp_path, tuned()), Query(select="acc"))
    assert [panel.title for panel in made.chart.panels] == ["wine", "iris"]
    assert made.csv().splitlines()[0] == "dataset,method,lr,metric,step,mean,std,low,high,n,n_planned"
    ends = [(row["method"], row["lr"], row["mean"]) for row in rows(made) if row["step"] == "10"]
    assert ends == [("erm", "0.01", "6.0"), ("ours", "0.01", "16.0")] * 2
    assert "For each line, lr chosen by the highest mean acc." in made.notes()


def test_a_line_never_averages_over_a_parameter(tmp_path):
    with pytest.raises(BadInput, match=r"average over lr.*--by, --panels or --x"):
        figure(runs(tmp_path, tuned()), Query(rows=["method"]))


def test_a_metric_against_a_parameter_has_the_tables_numbers_in_order(tmp_path):
    made = figure(runs(tmp_path, tuned()), x="lr", spread="sem")
    found = [(row["lr"], float(row["mean"]), float(row["sem"])) for row in rows(made)[:3]]
    assert found == [(lr, mean, pytest.approx(1)) for lr, mean in (("0.001", 3), ("0.01", 6), ("0.1", 2))]


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([1e-4, 1e-3, 1e-2], "log"),
        ([32, 64, 128], "log"),
        ([0, 1e-4, 1e-2], "symlog"),
        ([0.1, 0.3, 0.5, 0.7], "linear"),
        ([-1, 1, 100], "linear"),
        (["adam", 1], "categories"),
    ],
)
def test_the_axis_suits_the_values_and_a_method_without_the_parameter_is_a_level(tmp_path, values, scale):
    sweep = methods("baseline")
    for value in values:
        sweep.add({"method": "ours", "p": value}, [4, 6])
    made = figure(runs(tmp_path, sweep), x="p")
    assert made.chart.x_scale == scale
    lines = drawing.draw(made.chart, made.options).axes[0].lines
    assert (list(lines[0].get_xdata()), list(lines[0].get_ydata())) == ([0, 1], [2, 2])


def test_a_jump_that_is_a_seed_leaving_is_dotted_and_counted(tmp_path):
    (view,) = (views := runs(tmp_path, Sweep().add({}, [1, 9]))).values()
    log(view, "job0", [(20, {"acc": 1})])
    made = figure(views)
    assert [(row["mean"], row["n"], bool(row["std"])) for row in rows(made)[1:]] == [
        ("5.0", "2", True),
        ("1.0", "1", False),
    ]
    solid, dotted = drawing.draw(made.chart, made.options).axes[0].lines[:2]
    assert math.isnan(solid.get_ydata()[2])
    assert (list(dotted.get_ydata()[1:]), dotted.is_dashed()) == ([5, 1], True)
    assert "a mean of fewer" in made.caveats()[0]


@pytest.mark.parametrize("x", [None, "lr"])
def test_incomplete_lines_mixed_code_and_nan_are_marked(tmp_path, x):
    sweep, done = Sweep(), Outcome(State.SUCCEEDED, 1, {"acc": 1})
    sweep.add({"method": "failed", "lr": 1}, [1, Outcome(State.FAILED, 1)])
    sweep.add({"method": "mixed", "lr": 1}, [replace(done, source="a"), replace(done, source="b")])
    sweep.add({"method": "wild", "lr": 1}, [1, math.nan]).add({"method": "waits", "lr": 1}, [None])
    made = figure(runs(tmp_path, sweep), x=x)
    assert {"failed *", "mixed †", "wild", "waits *"} <= set(texts(made))
    assert [each.rpartition(": ")[2] for each in made.caveats()] == ["failed; waits.", "mixed.", "wild."]


def test_a_name_that_only_running_jobs_have_logged_can_be_drawn(tmp_path):
    (view,) = (views := runs(tmp_path, Sweep().add({}, [Outcome(State.RUNNING, 1)]))).values()
    log(view, "job0", [(11, {"loss": 2}), (12, {"loss": 1})])
    assert [row["mean"] for row in rows(figure(views, Query(["loss"])))] == ["2.0", "1.0"]
    with pytest.raises(BadInput, match="Did you mean loss"):
        figure(views, Query(["los"]))


def test_a_single_value_has_no_curve(tmp_path):
    view = view_of(tmp_path, Sweep().add({}, [1]))
    log(view, "job0", [(0, {"acc": 1})])
    with pytest.raises(BadInput, match="--x NAME"):
        figure({"0": view}).csv()


def test_a_method_keeps_its_style_in_every_figure(tmp_path):
    names = [f"m{n}" for n in range(12)]
    views = runs(tmp_path, methods(*names[:6]), methods(*names[6:]))

    def styles(*arguments):
        return {line.points[0].place[0]: line.style for _, line in figure(*arguments).chart.lines()}

    whole, (first, second) = styles(views), ({name: view} for name, view in views.items())
    assert len(set(whole.values())) == 12
    query = Query(where=[Condition("method", "m3,m9")], order=["m9"], rename={"m3": "Ours"})
    for part in (styles(views, query), styles(second | first), styles(first), styles(second, None, views)):
        assert part.items() <= whole.items()


@pytest.mark.parametrize("x", [None, "method"])
def test_users_text_stays_text(tmp_path, x, recwarn):
    names = ["_a", "$x^$", r"\$\b$", "=1+1", "方"]
    made = figure(runs(tmp_path, methods(*names, HOSTILE)), x=x, width=12)
    assert {*names[:-1], r"\u65b9"} <= set(texts(made))
    assert "'=1+1" in {row["method"] for row in rows(made)}
    assert made.caveats() == ["The font lacks 方, so codes stand in. Use --rename OLD=NEW."]
    assert not [each for each in recwarn if "Glyph" in str(each.message)]


@pytest.mark.parametrize("form", ["pdf", "svg", "png"])
def test_the_bytes_depend_on_neither_the_date_nor_matplotlibs_settings(tmp_path, form, monkeypatch):
    views = runs(tmp_path, methods("a"))
    before = figure(views).render(form)
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "5")
    with mpl.rc_context({"text.usetex": True, "savefig.bbox": "tight", "axes.facecolor": "red"}):
        assert figure(views).render(form) == before
        assert mpl.rcParams["text.usetex"]


@pytest.mark.parametrize("limits", [{"ylim": "50,"}, {"ylim": ",-50"}, {"xlim": "50,"}])
def test_a_limit_beyond_all_numbers_does_not_turn_its_axis_round(tmp_path, limits):
    with pytest.raises(BadInput, match=f"outside --{next(iter(limits))}"):
        figure(runs(tmp_path, methods("a")), **limits).render("svg")


def test_a_line_that_the_limits_hide_is_named(tmp_path):
    made = figure(runs(tmp_path, methods("weak").add({"method": "strong"}, [90, 92])), ylim="80,100")
    assert made.caveats() == ["No mean lies within the limits of the axes: weak."]


@pytest.mark.parametrize(("at", "x", "is_noted"), [("acc", None, False), ("acc", "method", True), (None, None, True)])
def test_only_a_validation_curve_is_selected_on_without_a_note(tmp_path, at, x, is_noted):
    sweep = tuned()
    sweep.plan.stages["main"].metrics.append(Metric("test", at=at))
    query = Query(metrics=["acc"], rows=[] if x else ["method"], select="acc", maximize={"acc": True})
    assert ("optimistic" in " ".join(figure(runs(tmp_path, sweep), query, x=x).caveats())) == is_noted


def test_a_figure_too_small_for_its_labels_is_refused(tmp_path):
    with pytest.raises(BadInput, match="larger --width or --height"):
        figure(runs(tmp_path, tuned()), width=1, height=1).render("svg")


@pytest.mark.parametrize(
    "options",
    [
        {"xlim": "5"},
        {"ylim": "2,1"},
        {"ylim": "nan,"},
        {"ylim": "-1e308,1e308"},
        {"ylim": "0,1", "log_y": True},
        {"width": 240},
        {"smooth": 0},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(BadInput, match=f"--{next(iter(options))}"):
        FigureOptions(**options)
