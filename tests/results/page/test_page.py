import math
import re
from dataclasses import replace

import pytest

from labq.model.outcome import Outcome
from labq.model.states import State
from results.figures.styles import Style
from results.page import charts, writer
from results.page.labels import told_apart
from tests.results.page.pages import dots, hostile, log, page_of, ran, search, view_of
from tests.results.sweeps import Sweep, base_to_new


def test_points_are_ranked_with_their_spread_and_what_became_of_their_other_jobs(tmp_path):
    sweep = Sweep(maximize="acc", params={"epochs": 3})
    sweep.add({"lr": 1}, [50, 52]).add({"lr": 2}, [math.nan, 1]).add({"lr": 3}, [99, State.FAILED])
    page = page_of(view_of(tmp_path, sweep.add({"lr": 4}, [80, 82]).add({"lr": 5}, [State.RUNNING, None])))
    assert page.rows() == [
        ["1", "4", "81.00 ± 1.41", "2/2"],
        ["2", "1", "51.00 ± 1.41", "2/2"],
        ["3", "3", "99.00", "1/2"],
        ["", "5", "\u2013", "0/2"],
        ["", "2", "NaN", "2/2"],
    ]
    assert [point[4] for point in page.table["points"][2:4]] == [
        {"succeeded": 1, "failed": 1},
        {"running": 1, "waiting": 1},
    ]
    assert page.tiles() == ["Highest acc of the complete points 81.00 ± 1.41 lr=4"]
    assert page.head["shares"] == [["succeeded", 7, 70], ["failed", 1, 10], ["running", 1, 10], ["waiting", 1, 10]]
    assert (page.head["title"], page.head["verdict"], page.head["shared"]) == (
        "00000-digits",
        "running",
        [["epochs", "3"]],
    )


def test_stages_and_datasets_are_ranked_by_the_harmonic_mean_of_their_averages(tmp_path):
    sweep = base_to_new()
    for alpha, new in ((1, 20), (2, 60)):
        for dataset, base in (("pets", 80), ("cars", 40)):
            sweep.add({"alpha": alpha}, [base], dataset, "train").add({"alpha": alpha}, [new], dataset, "test")
    page = page_of(view_of(tmp_path, sweep))
    assert page.rows() == [
        ["1", "2", "60.00", "60", "60", "2/2"],
        ["2", "1", "30.00", "60", "20", "2/2"],
    ]
    assert [row[:3] for row in page.rows(by_dataset=True)[:2]] == [["1", "2", "pets"], ["1", "2", "cars"]]
    assert [row[3] for row in page.rows(by_dataset=True)] == ["68.57", "48.00", "32.00", "26.67"]
    assert list(page.charts()) == ["H by alpha"]


def test_a_single_training_shows_its_metrics_and_no_ranking(tmp_path):
    page = page_of(view_of(tmp_path, Sweep({"main": []}).add({}, [ran(0, 75, loss=0.25)])))
    assert page.tiles() == ["loss 0.2500", "Elapsed 1 min 15 s on 1 card of 1 host"]
    assert page.rows() == [["", "0.2500", "1/1"]] and not page.table["is_ranked"]
    assert not any([page.charts(), page.curves["lines"], page.faults, page.analysis["search"]])


def test_a_run_with_no_job_yet_or_no_metric_has_a_page(tmp_path):
    assert page_of(view_of(tmp_path, search(0))).rows() == []
    page = page_of(view_of(tmp_path, Sweep({"main": []}).add({"x": 1}, [{}]).add({"x": 2}, [State.CANCELLED])))
    assert page.rows() == [["", "1", "1/1"], ["", "2", "0/1"]]


def test_a_lead_within_the_noise_of_the_seeds_is_called_so(tmp_path):
    for second, is_close in ((79, True), (10, False)):
        sweep = Sweep(maximize="acc").add({"x": 1}, [78, 84]).add({"x": 2}, [second, second + 1])
        assert ("cannot be told apart" in page_of(view_of(tmp_path, sweep)).source) is is_close


def test_a_dot_stands_at_its_value_and_its_whisker_spans_a_deviation_each_way(tmp_path):
    sweep = Sweep(maximize="acc").add({"lr": 10}, [10, 20, 30]).add({"lr": 9}, [30]).add({"lr": 100}, [10])
    figure = page_of(view_of(tmp_path, sweep)).charts()["acc by lr"]
    ticks, levels = ({label: at for at, label in figure[axis]["ticks"]} for axis in "xy")
    assert list(ticks) == ["9", "10", "100"]
    assert dots(figure) == {
        "#1: 30.00 at 9": (ticks["9"], levels["30"]),
        "#2: 20.00 ± 10.00 at 10": (ticks["10"], levels["20"]),
        "#3: 10.00 at 100": (ticks["100"], levels["10"]),
    }
    assert [dot[4] for dot in figure["dots"] if dot[4]] == [[levels["10"], levels["30"]]]


def test_values_that_span_decades_are_scattered_on_a_log_axis(tmp_path):
    sweep = Sweep(maximize="acc")
    for n in range(8):
        sweep.add({"lr": 10.0**-n, "depth": n * n}, [n])
    figures = page_of(view_of(tmp_path, sweep)).charts()
    xs = sorted(x for x, _ in dots(figures["acc by lr"]).values())
    assert xs == pytest.approx([xs[0] + n * (xs[-1] - xs[0]) / 7 for n in range(8)], abs=0.2)
    assert [figures[f"acc by {name}"]["x_title"] for name in ("lr", "depth")] == ["lr (log scale)", "depth"]


def test_a_search_shows_its_progress_and_which_parameter_mattered(tmp_path):
    page = page_of(view_of(tmp_path, search(40)))
    progress, shares = page.analysis["search"]
    assert [name for name, _ in shares] == ["lr", "dropout"]
    heights = [float(y) for y in re.findall(r" ([\d.]+)", progress["lines"][0][0])]
    assert heights == sorted(heights) and heights[0] < heights[-1] == max(y for _, y in dots(progress).values())
    by_lr = page.charts()["loss by lr"]
    assert by_lr["x"]["is_log"] and len(dots(by_lr)) == 32
    assert by_lr["lines"][0][0].count("M") == 8


@pytest.mark.parametrize(
    "numbers",
    [
        (math.nan, math.nan),
        (math.inf, -math.inf, 1),
        (1.7e308, -1.7e308, 0),
        (9e299, -9e299),
        (5e-324, 1e-320),
        (1e-299, 9e299),
        (1, 1 + 1e-15),
        (1e17, 1e17 + 16),
        (0, 0),
    ],
)
def test_no_number_breaks_a_chart(tmp_path, numbers):
    sweep = Sweep(maximize="acc").add({"x": 10**400, "y": numbers[0]}, numbers)
    for n, number in enumerate(numbers * 4):
        sweep.add({"x": n, "y": number * (1 - n / 100)}, [number])
    view = view_of(tmp_path, sweep)
    for job in view.jobs:
        log(view, job.name, [(number, {"loss": number}) for number in numbers])
    for chart in page_of(view).charts().values():
        places = [
            *(at for axis in "xy" for at, _ in chart[axis]["ticks"]),
            *(at for dot in chart["dots"] for at in dot[:2]),
        ]
        assert all(0 <= at <= charts.WIDTH for at in places)


def test_failures_come_by_cause_with_the_end_of_the_log_of_the_rank_that_failed(tmp_path):
    oom, missing = Outcome(State.FAILED, 1, cause="out of memory", rank=1), Outcome(State.FAILED, 1, hint="Acc = 1")
    view = view_of(tmp_path, Sweep().add({}, [missing, *[oom] * 12]))
    view.run.job("job1").begin_attempt(1).rank_log(1).write_text("early\n" * 99 + "\r1%\r\x1b[31m99%\n  a < b\n")
    page = page_of(view)
    first, second = page.faults[0]
    assert first[:3] == ["out of memory", 12, [f"job{n}" for n in range(1, 11)]]
    assert first[5] == "early\n" * 18 + "99%\n  a < b"
    assert second[3:] == ["Acc = 1", "jobs/job0/log.txt", ""]
    assert [page.table["texts"][job[9]] for job in page.table["jobs"]] == ["", *["out of memory"] * 12]


def test_hostile_text_stays_text_and_the_page_names_nothing_to_load(tmp_path):
    page = page_of(hostile(tmp_path))
    tags = [tag for tag, _ in page.tags]
    assert (tags.count("script"), tags.count("style"), tags.count("img")) == (6, 1, 0)
    attributes = [pair for _, each in page.tags for pair in each.items()]
    assert [pair for pair in attributes if re.match("on|src|href|style", pair[0])] == [("href", "data:,")]
    assert not re.search(r"url\(|@import|innerHTML|[\x00\x1b]", page.source)
    assert all("</script>" in str(part) for part in (page.head, page.table, page.analysis, page.faults, page.curves))
    assert "{{7*7}}&lt;" in page.faults[0][0][0]


def test_ten_thousand_jobs_that_fill_every_section_make_under_five_megabytes(tmp_path):
    long, metrics = '"' * 300, [f"m{n}" for n in range(12)]
    sweep = Sweep({"main": metrics}, maximize="m0", params={f"{long}{n}": long for n in range(2)})
    for n in range(500):
        good = ran(n, 0.5, host=f"{n % 9}{long}", gpus=[n % 8], **dict.fromkeys(metrics, n / 7))
        bad = replace(good, state=State.FAILED, cause=f"{n}{long * 2}", hint=f"{long}\n" * 9)
        point = {f"{'<' * 50}{k}": f"{long[:70]}{n % 10}" if k else n for k in range(13)}
        sweep.add(point, [good], "a").add(point, [bad], "b").add(point, [good], "b")
        sweep.jobs += [replace(sweep.jobs[-1], name=f"{n}-{k}", point={}) for k in range(17)]
        sweep.outcomes |= {job.name: replace(good, metrics={}) for job in sweep.jobs[-17:]}
    view = view_of(tmp_path, sweep)
    for job in view.jobs[1:400:20]:
        view.run.job(job.name).begin_attempt(1).log.write_text(f"{long}\n" * 30)
    for job in view.jobs[-100::20]:
        log(view, job.name, [(step, dict.fromkeys(metrics, step % 7)) for step in range(500)])
    page = page_of(view)
    assert len(view.jobs) == 10_000 and len(page.source.encode()) < 5_000_000
    assert all(
        [page.rows(by_dataset=True), page.charts(), page.curves["lines"], page.analysis["timeline"], page.faults]
    )
    assert sum(job[2] == "failed" for job in page.table["jobs"]) == 500


def test_a_long_table_and_a_crowded_chart_keep_the_best_and_count_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_TABLE_BYTES", 6000)
    sweep = Sweep(maximize="acc")
    for n in range(300):
        sweep.add({"x": n}, [n])
    page = page_of(view_of(tmp_path, sweep))
    kept = [row[1] for row in page.rows()]
    assert 10 < len(kept) < 100 and kept == [str(299 - n) for n in range(len(kept))]
    assert page.table["omitted"]["points"] == 300 - len(kept) and page.analysis["effects"][1:3] == [240, 300]
    assert {"#1: 299 at 299", "#300: 0 at 0"} < dots(page.charts()["acc by x"]).keys()


def test_labels_keep_what_differs_however_long_the_names():
    names = [
        f"/data/{'a' * 90}/{model}/{'b' * 90}/fold{fold}/{'c' * 90}" for model in ("vit", "vgg") for fold in (1, 2)
    ]
    labels = told_apart([*names, names[0] + "x", "short"])
    assert len(set(labels.values())) == 6 and max(map(len, labels.values())) < 40 and labels["short"] == "short"
    assert "vgg" in labels[names[3]] and "d2" in labels[names[3]]


def test_the_lines_have_the_colours_of_the_papers_figures(tmp_path):
    source = page_of(view_of(tmp_path, Sweep().add({}, [1]))).source
    assert re.findall(r"--line\d: (#\w+)", source)[:7] == [Style.numbered(n).color for n in range(7)]
