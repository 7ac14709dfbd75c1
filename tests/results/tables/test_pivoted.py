"""The table for a paper: what it says, what it refuses, and the commands that print it."""

import json
import math
import re
import subprocess
from dataclasses import replace

import pytest
from click.testing import CliRunner

from labq.errors import BadInput
from labq.model.outcome import Outcome
from labq.model.states import State
from labq.model.values import Value
from producers import cli
from results.analysis.query import Condition, Query
from results.rundir import RunDir, RunInfo
from results.tables.markup import latex_document
from results.tables.pivoted import PaperTable, TableOptions
from tests.results.sweeps import Sweep, base_to_new

LOW, HIGH = [70, 71, 72], [90, 91.5, 92]


def table(*runs, where=(), options=None, **query):
    query = Query(where=list(map(Condition.parse, where)), **query)
    return PaperTable(dict(zip("abc", runs, strict=False)), query, TableOptions(**options or {}))


def column(name, paper):
    return [record[name] for record in paper.records()]


def tuned(*vals):
    """A point for each list of validation scores, whose test score is its number."""
    sweep = Sweep({"main": ["val", "test"]}, maximize="val")
    for lr, seeds in enumerate(vals):
        sweep.add({"lr": lr}, [each if isinstance(each, State) else {"val": each, "test": lr} for each in seeds])
    return sweep


def methods(ours="ours"):
    sweep = Sweep(maximize="acc")
    for dataset in ("wine", "iris"):
        sweep.add({"method": "erm"}, LOW, dataset).add({"method": ours}, HIGH if dataset == "wine" else LOW, dataset)
    return sweep


@pytest.mark.parametrize(
    ("vals", "chosen", "note"),
    [
        ([[9, State.PRUNED], [1, 2]], 1, "1 of those is better so far: lr=0 has val 9 from 1 of 2 jobs."),
        ([[9, math.nan], [1, 2]], 1, "passed over 1 point that is incomplete or NaN"),
        ([[1, State.FAILED], [2, State.FAILED]], 1, "no point was complete, and the best so far is shown"),
        ([[math.nan], [math.nan]], 0, "no point has a val to go by"),
        ([[0, 0], [1, 2], [2, 1]], 1, "the best points tie"),
        ([[1], [2, 3]], 1, "on more seeds than others"),
    ],
)
def test_selection_says_what_a_reader_should_doubt(vals, chosen, note):
    paper = table(tuned(*vals), metrics=["test"], select="val")
    assert column("mean", paper) == [chosen]
    assert note in paper.render("markdown")


def test_only_selecting_on_what_is_shown_is_called_optimistic():
    assert table(tuned([1], [2]), metrics=["test"], select="val").pivot.caveats() == []
    assert "optimistic" in table(tuned([1], [2]), metrics=["val"], select="main.val").render("markdown")


@pytest.mark.parametrize("name", ["lr", "run", "metric", "mean", "seed", "dataset"])
def test_a_cell_never_averages_over_a_parameter_and_the_remedies_work(name):
    runs = [Sweep().add({"m": m, name: 1}, [1], "d").add({"m": m, name: 2}, [2], "d") for m in "xy"]
    with pytest.raises(BadInput, match=f"average over (param.)?{name}") as error:
        table(*runs, rows=["m"])
    typed = re.search(r"--where (\S+)=VALUE", str(error.value))[1]
    assert column("mean", table(*runs, rows=["m"], where=[f"{typed}=2"])) == [2, 2]
    assert column("mean", table(*runs, rows=["m", typed])) == [1, 2, 1, 2]


def test_a_seed_that_is_a_parameter_is_averaged_and_never_selected():
    sweep = Sweep().add({"seed": 1}, [1]).add({"seed": 2}, [3])
    sweep.jobs = [replace(job, seed=None) for job in sweep.jobs]
    assert column("mean", table(sweep, select="acc")) == [2]


def test_a_number_is_the_same_however_a_run_spells_it():
    one, other = Sweep().add({"lr": Value("1e-3", 0.001)}, [1]), Sweep().add({"lr": 0.001}, [3], first_seed=2)
    assert column("mean", table(one, other, rows=["lr"])) == [2]


def test_runs_of_other_code_or_another_command_stay_apart():
    one, recoded = (Sweep().add({"m": "x"}, [Outcome(State.SUCCEEDED, 1, {"acc": 1}, source=s)]) for s in "pq")
    reworded = Sweep().add({"m": "x"}, [one.outcomes["job0"]])
    reworded.plan.stages["main"] = replace(one.plan.stages["main"], command=["other"])
    for other in (recoded, reworded):
        with pytest.raises(BadInput, match="average over run"):
            table(one, other, rows=["m"])
        assert column("run", table(one, other, rows=["m", "run"])) == ["a", "b"]


def test_a_run_as_the_baseline_is_not_merged_away():
    paper = table(Sweep().add({}, LOW), Sweep().add({}, [80, 81, 82]), options={"against": "a"})
    assert column("difference", paper) == [None, 10]


def test_a_harmonic_mean_keeps_the_meaning_that_its_own_run_gave_it():
    def run(*parts):
        sweep = Sweep({"main": ["x", "y", "z"]}, harmonic={"H": list(parts)} if parts else {})
        return sweep.add({}, [{"x": 2, "y": 2, "z": 6}])

    assert column("mean", table(run("x", "y"), run("x", "z"), metrics=["H"])) == [2, 3]
    assert column("mean", table(run(), run("x", "z"), metrics=["H"])) == [3]


def test_selection_on_average_goes_by_the_harmonic_mean_that_is_shown():
    sweep = base_to_new()
    for lr, dataset, base, new in [(1, "a", 40, 40), (1, "b", 40, 40), (2, "a", 90, 10), (2, "b", 10, 90)]:
        sweep.add({"lr": lr}, [base], dataset, "train").add({"lr": lr}, [new], dataset, "test")
    assert column("mean", table(sweep, metrics=["H"], select="H", select_on="average")) == [18, 18, 50]


def test_a_point_is_chosen_by_a_stage_that_ran_on_another_dataset():
    sweep = Sweep({"train": ["val"], "transfer": ["test"]}, maximize="val")
    for lr, val, tests in [(1, 5, (8, 9)), (2, 6, (1, 2))]:
        sweep.add({"lr": lr}, [val], "source", "train")
        sweep.add({"lr": lr}, tests[:1], "a", "transfer").add({"lr": lr}, tests[1:], "b", "transfer")
    assert column("mean", table(sweep, metrics=["test"], select="val")) == [1, 2, 1.5]


def test_a_baseline_without_a_parameter_stands_for_its_other_values():
    sweep = Sweep().add({"m": "erm"}, [1]).add({"m": "erm", "alpha": 1}, [2])
    sweep.add({"m": "mixup", "alpha": 1}, [10]).add({"m": "mixup", "alpha": 2}, [10])
    assert column("difference", table(sweep, options={"against": "erm"})) == [None, None, 8, 9]
    assert "leaves out 1 job without" in table(sweep, where=["alpha=1"]).pivot.remarks()[0]
    assert column("mean", table(sweep, where=["alpha=1,"])) == [1, 2, 10]


@pytest.mark.parametrize(
    ("erm", "ours", "why"),
    [
        ([1], HIGH, "too few seeds"),
        ([1, 1], [2, 2], "the seeds do not differ"),
        ([1, math.inf], HIGH, "a seed gave NaN or infinity"),
        ([State.FAILED], HIGH, "one side has no number"),
    ],
)
@pytest.mark.parametrize("paired", [False, True])
def test_where_there_can_be_no_test_it_says_why(erm, ours, why, paired):
    paper = table(Sweep().add({"m": "erm"}, erm).add({"m": "ours"}, ours), options={"against": "erm", "paired": paired})
    assert f"No test for 1 comparison: {why}" in paper.render("markdown")
    assert column("p", paper) == [None, None]


def test_a_pair_is_tested_whatever_an_unpaired_seed_gave():
    sweep = Sweep().add({"m": "erm"}, [*LOW, math.inf]).add({"m": "ours"}, HIGH)
    assert table(sweep, options={"against": "erm", "paired": True}).contrasts[0].result.is_significant


def test_marks_and_quoted_rows_stand_in_their_places():
    options = {"against": "erm", "quoted": {"Prior": {"wine": "80.1 ± 0.4", "iris": "75"}}}
    sheet = table(methods(), rename={"ours": "Ours"}, order=["ours"], options=options).sheet()
    assert [names for names, _ in sheet.rows] == [["Prior†"], ["Ours"], ["erm"]]
    assert [each.numbers for each in sheet.rows[0][1]] == [["80.1", "0.4"], ["75"], ["77.55"]]
    assert [[each.marks for each in row] for _, row in sheet.rows[1:]] == [["*", "", "*"], ["", "", ""]]
    assert [each.is_best for each in sheet.rows[0][1]] == [False, True, False]
    with pytest.raises(BadInput, match="Did you mean wine"):
        table(methods(), options={"quoted": {"Prior": {"wnie": "1"}}}).sheet()


def table_with(name):
    return table(methods(name), rename={"acc": name, "wine": name}, options={"against": name})


def test_text_stays_text_in_a_spreadsheet():
    assert "'=a_b" in table_with("=a_b").render("csv")


@pytest.mark.heavy
def test_text_stays_text_and_the_latex_compiles(tmp_path):
    (tmp_path / "t.tex").write_text(latex_document(table_with(r"=a_b & 5% \stop{ #1 $|").render("latex")))
    subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, check=True, input=b"", capture_output=True)


def test_only_a_column_with_marks_gets_room_for_them():
    latex = table(methods(), rows=["method"], columns=["dataset"], options={"against": "erm"}).render(
        "latex", ["table"]
    )
    assert r"{tabular}{lr@{\hspace{2\tabcolsep}\hspace{0.4em}}rr}" in latex


def test_a_comparison_names_what_each_side_chose(labq):
    assert "dataset=wine has method=ours." in labq("compare dataset=wine dataset=iris --select acc --maximize acc")


@pytest.fixture
def labq(tmp_path, monkeypatch):
    """Runs a verb on a stored run."""
    monkeypatch.setenv("LABQ_HOME", str(tmp_path / "home"))
    run, sweep = RunDir.create(tmp_path, "digits"), methods()
    run.write_info(RunInfo("id", "ada"))
    run.write_plan(sweep.plan, sweep.jobs)
    for name, outcome in sweep.outcomes.items():
        run.job(name).accept(outcome)
    run.finished.touch()

    def invoke(line):
        verb, *words = line.split()
        return CliRunner().invoke(cli.root, [verb, str(run.path), *words], catch_exceptions=False).stdout

    return invoke


def test_the_commands_print_a_table_and_a_comparison(labq):
    lines = labq("report --rows method --where dataset=wine --rename ours=Ours -f csv --digits 1").splitlines()
    assert lines == ["method,metric,mean,std,n,n_planned,mixed_code", "erm,acc,71.0,1.0,3,3,", "Ours,acc,91.2,1.0,3,3,"]
    wine, iris = json.loads(labq("compare method=ours method=erm --json"))
    assert (wine["dataset"], wine["test"], wine["n"], iris["difference"]) == ("wine", "welch", 3, 0)
    assert wine["low"] < 20.17 < wine["high"] and wine["p_adjusted"] == 2 * wine["p"]
    said = labq("compare method=ours method=erm")
    assert "The difference is method=ours less method=erm." in said and "| 91.17 ± 1.04 | 71.00 ± 1.00 |" in said


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("report --rows metod", "Did you mean method?"),
        ("report --where method=our", "Did you mean ours?"),
        ("report --select ac", "Did you mean acc?"),
        ("report --against ERM", "Did you mean erm?"),
        ("report --rename our=Ours", "Did you mean ours?"),
        ("report --rows seed", "Seeds are averaged"),
        ("report --where method=ours --against erm", "no job with method=erm"),
        ("report --paired", "goes with --against"),
        ("compare method=ours", "two conditions"),
        ("compare method=ours dataset=wine", "dataset=wine would be an average over method"),
        ("compare method=ours method!=erm", "jobs in common"),
    ],
)
def test_a_mistake_gets_its_cause_or_the_nearest_name(labq, line, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        labq(line)


def test_a_run_with_no_dataset_has_no_average_over_datasets():
    paper = table(methods(), Sweep({"main": ["loss"]}).add({"method": "other"}, [1]), rows=["method"])
    assert [each["dataset"] for each in paper.records() if each["method"] == "other"] == [None]
