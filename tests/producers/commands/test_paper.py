"""`labq paper` on real runs, which are made once and copied for each test."""

import json
import re
import shutil
import statistics
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from scipy import stats

from labq.errors import BadInput
from producers.commands.paper import paper
from results.figures import figure
from results.view import RunView
from tests.lab import Lab

SEEDS = (1, 2, 3)
# By val, the best lr is 1e-3 for erm and 1e-2 for ours. By test it would be the other.
JOB = """
    case $1$2 in erm1e-3) v=8 t=70;; erm1e-2) v=7 t=75;; ours1e-3) v=6 t=95;; ours1e-2) v=9 t=90;; *) v=5 t=50;; esac
    [ $3 = iris ] && t=$((t - 65))
    [ $1$4 = flaky2 ] && exit 1
    echo "epoch 1 val: 1 test: 1"
    echo "epoch 2 val: $v test: $((t + $4 * $4))"
"""
MAIN = {"rows": "method", "select": "val", "metric": "test", "against": "erm"}
CURVES = {"metric": "val", "by": "method", "select": "val"}
OURS = {"where": {"method": "ours", "dataset": "wine"}, "select": "val", "metric": "test"}


def scores(base):
    return [base + seed * seed for seed in SEEDS]


@pytest.fixture(scope="module")
def made(standing, tmp_path_factory):
    with closing(Lab(tmp_path_factory.mktemp("paper"), LABQ_BROKER=standing.env["LABQ_BROKER"])) as lab:
        metrics = {name: {"text": f"{name}: {{}}", "step": "epoch {}"} for name in ("val", "test")}
        keys = {"command": "sh job.sh {method} {lr} {dataset} {seed}", "metrics": metrics, "maximize": "val"}
        lab.write("job.sh", JOB)
        grid = {"method": ["erm", "ours"], "lr": ["1e-3", "1e-2"]}
        lab.config("sweep.yaml", grid=grid, datasets=["wine", "iris"], seeds=list(SEEDS), **keys)
        lab.config("flaky.yaml", grid={"method": ["flaky"], "lr": ["1e-3"]}, datasets=["wine"], seeds=[1, 2], **keys)
        lab.run("git", "init", "-q")
        lab.run("git", "add", ".")
        lab.run("git", "-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-qm", "first")
        lab.labq("grid", "sweep.yaml")
        lab.labq("grid", "flaky.yaml", code=1)
        lab.labq("grid", "flaky.yaml", "--set", "name=mixed", code=1)
        lab.write("job.sh", JOB.replace("flaky2", "none"))
        lab.labq("resume", "mixed", "--resnapshot")
        return lab.dir


class Project:
    def __init__(self, made, folder):
        shutil.copytree(made / "runs", folder / "runs", symlinks=True)
        self.config, self.output = folder / "paper.yaml", folder / "generated"

    def build(self, *options, **keys):
        if keys:
            self.config.write_text(yaml.safe_dump({"runs": "sweep", **keys}, sort_keys=False))
        arguments = [str(self.config), *options]
        return CliRunner().invoke(paper, arguments, standalone_mode=False, catch_exceptions=False)

    def files(self):
        return {path.name: path.read_bytes() for path in self.output.glob("*")}

    def text(self, name):
        return (self.output / name).read_text()

    def macros(self):
        return dict(re.findall(r"\\newcommand\{\\(\w+)\}\{(.*)\}", self.text("numbers.tex")))


@pytest.fixture
def project(made, tmp_path):
    return Project(made, tmp_path / "one")


def test_the_same_runs_give_the_same_bytes_anywhere_and_are_read_once(made, project, tmp_path, monkeypatch):
    keys = {"tables": {"main": MAIN}, "figures": {"curves": CURVES}, "numbers": {"ours": OURS | {"runs": 0}}}
    reads, refresh = [], RunView.refresh
    monkeypatch.setattr(RunView, "refresh", lambda view: reads.append(view) or refresh(view))
    project.build(**keys)
    assert len(reads) == 1
    tables = {"main.tex", "main-chosen.tex", "main-differences.tex"}
    assert project.files().keys() == {*tables, "curves.pdf", "curves.csv", "numbers.tex", "labq-paper.json"}
    assert project.text("main.tex").count(r"\begin{tabular}") == 1

    other = Project(made, tmp_path / "some where/else")
    other.config.write_bytes(b"\xef\xbb\xbf" + project.config.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.chdir(other.config.parent / "runs")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86400")
    other.build()
    assert other.files() == project.files()

    inodes = {path: path.stat().st_ino for path in project.output.iterdir()}
    assert "is up to date" in project.build().stdout
    assert inodes == {path: path.stat().st_ino for path in project.output.iterdir()}


def test_numbers_agree_with_scipy_and_have_the_digits_of_the_table(project):
    iris, cell = OURS | {"where": ["method=ours", "dataset=iris"]}, {"table": "main", "where": OURS["where"]}
    numbers = {
        "ours": OURS,
        "least": iris | {"where": {"method": "erm", "dataset": "iris"}},
        "both": OURS | {"show": "mean_spread"},
        "error": OURS | {"show": "spread", "spread": "sem", "digits": 3},
        "rate": OURS | {"chosen": "lr"},
        "gain": OURS | {"against": "erm", "show": "difference"},
        "loss": {**OURS, "where": {"method": "erm"}, "against": "ours", "show": "difference"},
        "plain": iris | {"against": "erm", "show": "p"},
        "holm": cell | {"show": "p_adjusted"},
        "overall": {"table": "main", "where": {"method": "ours"}},
        "seeds": cell | {"show": "n"},
    }
    project.build(tables={"main": MAIN}, numbers=numbers)
    mean, std, p = statistics.mean(scores(90)), statistics.stdev(scores(90)), stats.ttest_ind(scores(90), scores(70))[1]
    assert project.macros() == {
        "ours": f"{mean:.2f}",
        "least": "9.67",  # by itself, a number of this size would get four decimals
        "both": rf"\mbox{{{mean:.2f} $\pm$ {std:.2f}}}",
        "error": f"{stats.sem(scores(90)):.3f}",
        "rate": r"\mbox{1e-2}",
        "gain": "20.00",
        "loss": r"\mbox{$-$20.00}",
        "plain": f"{p:.3f}",
        "holm": f"{3 * p:.3f}",
        "overall": f"{mean - 32.5:.2f}",
        "seeds": "3",
    }
    assert rf"{mean:.2f} $\pm$ {std:.2f}" in project.text("main.tex")


def test_the_record_names_the_jobs_and_the_code_behind_a_number(made, project):
    project.build(numbers={"ours": OURS})
    record = json.loads(project.text("labq-paper.json"))
    number, name = record["numbers"]["ours"], "00000-sweep/method-ours_lr-{}_wine_seed-{}".format
    assert number["cells"][0]["jobs"] == [name("1e-2", seed) for seed in SEEDS]
    assert (number["not_selected"], number["passed_over"]) == ([name("1e-3", seed) for seed in SEEDS], [])
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=made, text=True).strip()
    source = json.loads((made / "runs/00000-sweep/run.json").read_text())["source_digest"]
    assert record["jobs"][name("1e-2", 1)] == {"state": "succeeded", "source": source, "commit": commit}

    project.build(runs=["sweep", "flaky"], numbers={"best": {**OURS, "where": {"dataset": "wine"}}})
    assert len(json.loads(project.text("labq-paper.json"))["numbers"]["best"]["passed_over"]) == 2


def test_a_quoted_row_keeps_its_digits_and_is_marked(project):
    project.config.write_text(
        "runs: sweep\nrename: {ours: Ours & co}\ntables:\n"
        "  main: {rows: method, select: val, metric: test, digits: 1, quoted: {Prior: {wine: 95.10, iris: 20 ± 0.50}}}"
    )
    project.build()
    assert r"Prior$\dagger$ & \textbf{95.10} & 20 $\pm$ 0.50 &" in project.text("main.tex")
    assert r"Ours \& co &" in project.text("main.tex")


def test_a_method_has_one_colour_in_figures_of_different_runs(project, monkeypatch):
    legends = []
    monkeypatch.setattr("results.figures.styles.zlib.crc32", lambda name: 0)  # all wish for the same colour
    monkeypatch.setattr(figure.PaperFigure, "render", lambda each, _: legends.append(each.chart.legend) or b"")
    project.build(figures={"all": CURVES | {"runs": ["sweep", "flaky"]}, "one": CURVES | {"runs": "flaky"}})
    assert len(legends[0]) == 3
    assert legends[1].items() < legends[0].items()


def test_check_names_each_stale_file_and_writes_nothing(project):
    done = project.build("--check", tables={"main": MAIN, "old": MAIN})
    assert (done.return_value, project.output.exists()) == (1, False)
    assert "main.tex is missing" in done.stdout
    project.build()
    main = project.output / "main.tex"
    main.write_bytes(main.read_bytes().replace(b"\n", b"\r\n"))
    assert project.build("--check").return_value == 0
    before = project.files()
    done = project.build("--check", tables={"main": MAIN | {"digits": 1}})
    assert (done.return_value, project.files()) == (1, before)
    assert "main.tex is out of date" in done.stdout
    assert "old.tex is out of date" in done.stdout
    assert "main-chosen.tex" not in done.stdout


@pytest.mark.parametrize(("run", "fault"), [("flaky", "is incomplete: 1 of 2 jobs"), ("mixed", "mixes code")])
def test_check_names_each_unsound_cell_of_a_table_a_figure_and_a_number(project, run, fault):
    entry = {"metric": "val"}
    keys = {"tables": {"t": entry | {"rows": "method"}}, "figures": {"f": entry}, "numbers": {"score": entry}}
    assert project.build(runs=run, **keys).stderr.count(fault) == 3
    done = project.build("--check")
    assert done.return_value == 1
    named = [line.partition(":")[0] for line in done.stdout.splitlines() if fault in line]
    assert sorted(named) == ["figures.f", "numbers.score", "tables.t"]
    assert "tables.t: method=flaky: " in done.stdout


def test_a_method_that_never_ran_on_a_dataset_fails_the_check_and_has_no_average(project):
    numbers = {"overall": {"table": "main", "where": {"method": "flaky"}}}
    project.build(runs=["sweep", "flaky"], tables={"main": MAIN}, numbers=numbers)
    assert "??" in project.macros()["overall"]
    assert "method=flaky, dataset=iris: it is incomplete" in project.build("--check").stdout


def test_only_files_that_labq_wrote_are_replaced_or_removed(project):
    project.build(tables={"main": MAIN})
    for name in ("notes.tex", "main-chosen.tex", "../outside.tex"):
        (project.output / name).write_text("mine")
    before = project.files()
    with pytest.raises(BadInput, match=r"(?s)chosen\.tex was edited.*notes\.tex was not written by labq"):
        project.build(tables={"main": MAIN | {"digits": 1}, "notes": MAIN})
    assert project.files() == before
    assert "Move or delete" in project.build("--check").stderr

    record = json.loads(project.text("labq-paper.json"))
    record["files"]["../outside.tex"] = record["files"]["main.tex"]
    shutil.copy(project.output / "main.tex", project.output / "../outside.tex")
    (project.output / "labq-paper.json").write_text(json.dumps(record))
    assert "main-chosen.tex has no entry any more" in project.build(numbers={"ours": OURS}).stderr
    assert project.files().keys() == {"notes.tex", "main-chosen.tex", "numbers.tex", "labq-paper.json"}
    assert (project.output / "../outside.tex").exists()

    project.config = Path(shutil.copy(project.config, project.config.with_name("second.yaml")))
    with pytest.raises(BadInput, match="an `output` of its own"):
        project.build()


def test_a_faulty_entry_is_refused_with_its_line_and_leaves_the_old_files(project):
    project.build(tables={"main": MAIN})
    before, changed = project.files(), {"main": MAIN | {"digits": 1}}
    for keys, message in [
        ({"figures": {"f": CURVES | {"panel": "dataset"}}}, "figures.f.panel: unknown key. Did you mean `panels`?"),
        ({"figures": {"f": CURVES | {"metric": "vall"}}}, "figures.f: There is no metric vall. Did you mean val?"),
        ({"figures": {"f": CURVES | {"width": "wide"}}}, "`width` is in inches"),
        ({"figures": {"../f": CURVES}}, "expected a file's name"),
        ({"tables": changed | {"Main-chosen": MAIN}}, "would replace main-chosen.tex"),
        ({"tables": {"numbers": MAIN}, "numbers": {"ours": OURS}}, "would replace numbers.tex"),
        ({"numbers": {"top1": OURS}}, "only the letters"),
        ({"numbers": {"alpha": OURS}}, "LaTeX keeps"),
        ({"numbers": {"ours": {"metric": "test", "where": "method=ours"}}}, "average over lr. Choose with `select`"),
        ({"numbers": {"ours": OURS | {"where": {"method": "ours"}, "show": "p"}}}, "needs a baseline"),
        ({"numbers": {"ours": OURS | {"against": "ours", "show": "p"}}}, "against itself"),
        ({"numbers": {"ours": {"table": "main"}}}, "It fits 2 cells"),
        ({"rename": {"our": "Ours"}}, "rename.our: There is no value, parameter or metric our. Did you mean ours"),
        ({"runs": "swep"}, "Did you mean sweep?"),
    ]:
        with pytest.raises(BadInput, match=rf"paper\.yaml, line \d+: .*{re.escape(message)}"):
            project.build(**{"tables": changed, **keys})
        assert project.files() == before


def test_a_paper_in_a_folder_of_its_own_names_runs_by_their_root(project):
    project.config = project.config.parent / "tex/paper.yaml"
    project.config.parent.mkdir()
    project.build(runs="../runs/sweep", output="../generated", numbers={"ours": OURS})
    assert project.macros() == {"ours": "94.67"}
