import csv
import io
import math
import re
import string
import subprocess

import pytest
from markdown_it import MarkdownIt

from labq.errors import BadInput
from labq.model.states import State
from results.tables.markup import escape_latex, latex_document
from results.tables.plain import render_report
from tests.results.sweeps import Sweep, base_to_new

AWKWARD = [
    "[1]",
    "*a*",
    "_a_b_",
    "a|b",
    r"\input{x}",
    "<b>&amp;",
    "`$x$`",
    "Zoë λ 数据 🙂 ð",
    string.punctuation,
    "=1+1",
]


def table(sweep, **options):
    """The cells of the Markdown, without the rule under the header."""
    lines = render_report(sweep if isinstance(sweep, dict) else {"run": sweep}, **options).splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    return [rows[0], *rows[2:]]


def two_by_two(last=(60, 62)):
    sweep = Sweep(maximize="acc").add({"lr": 1}, [80, 82], "dtd").add({"lr": 1}, [50, 52], "pets")
    return sweep.add({"lr": 2}, [76, 78], "dtd").add({"lr": 2}, last, "pets")


def awkward():
    sweep = Sweep({"main": ["acc_%"]}, maximize="acc_%", params={"#": "~^"})
    for n, text in enumerate(AWKWARD):
        sweep.add({"a&b": text}, [-n, 1e-9], "x_y").add({"a&b": "plain"}, [math.nan, None], text)
    return sweep


def test_datasets_stand_against_points_with_the_best_in_bold():
    assert table(two_by_two()) == [
        ["dataset", "lr=1: acc", "lr=2: acc"],
        ["dtd", "**81.00 ± 1.41**", "77.00 ± 1.41"],
        ["pets", "51.00 ± 1.41", "**61.00 ± 1.41**"],
        ["average", "66.00 ± 1.41", "**69.00 ± 1.41**"],
    ]


def test_an_incomplete_cell_is_marked_and_never_best():
    assert table(two_by_two([99, State.FAILED]))[2:] == [
        ["pets", "**51.00 ± 1.41**", "99.00 (1/2)"],
        ["average", "**66.00 ± 1.41**", "88.00 (3/4)"],
    ]
    assert table(two_by_two([None, None]))[3] == ["average", "**66.00 ± 1.41**", "- (2/4)"]


def test_with_no_datasets_each_point_is_a_row_and_nan_never_wins():
    sweep = Sweep({"main": ["cost"]}, minimize="cost", params={"epochs": 3})
    sweep.add({"lr": 1}, [math.nan]).add({"lr": 2}, [0.5]).add({"lr": 3}, [0.25]).add({"lr": 4}, [0.250001])
    assert table(sweep) == [["lr", "cost"], ["1", "nan"], ["2", "0.5000"], ["3", "**0.2500**"], ["4", "**0.2500**"]]
    assert render_report({"run": sweep}).endswith("\n\nBold: lowest cost. All with epochs=3.\n")


def test_a_metrics_direction_comes_from_the_user_the_config_or_its_name():
    names = ["goal_loss", "val_acc", "top1_error", "size"]
    sweep = Sweep({"main": names}, maximize="goal_loss")
    for number in (1, 2):
        sweep.add({"n": number}, [dict.fromkeys(names, number)])
    assert table(sweep)[2] == ["2", "**2**", "**2**", "2", "2"]
    assert table(sweep, maximize={"size": True, "goal_loss": False})[2] == ["2", "2", "**2**", "2", "**2**"]


def test_runs_are_compared_with_their_harmonic_means():
    def method(base, new):
        sweep = base_to_new()
        for dataset in ("dtd", "pets"):
            sweep.add({}, [base], dataset, "train").add({}, [new], dataset, "test")
        return sweep

    rows = table({"coop": method(90, 30), "dept": method(60, 60)}, digits=1)
    assert rows[0] == ["dataset", "coop: base", "coop: new", "coop: H", "dept: base", "dept: new", "dept: H"]
    assert rows[3] == ["average", "**90.0**", "30.0", "45.0", "60.0", "**60.0**", "**60.0**"]


def test_a_run_with_fewer_datasets_has_no_average():
    fewer = Sweep().add({}, [99], "dtd").add({}, [99], "cars")
    every = Sweep().add({}, [10], "dtd").add({}, [20], "cars").add({}, [30], "pets")
    rows = table({"one": Sweep().add({}, [99], "pets"), "fewer": fewer, "every": every})
    assert rows[-1] == ["average", "-", "-", "**20**"]


def test_runs_without_datasets_show_what_differs_between_them():
    runs = {name: Sweep(params={"net": net}).add({}, [n]) for name, net, n in [("a", "mlp", 5), ("b", "cnn", 7)]}
    assert table(runs) == [["run", "net", "acc"], ["a", "mlp", "5"], ["b", "cnn", "**7**"]]


def test_csv_keeps_numbers_as_numbers_and_formulas_as_text():
    sweep = Sweep().add({"x": "=1+1"}, [-1, -2, None]).add({"x": -5}, [1 / 3])
    assert list(csv.reader(io.StringIO(render_report({"run": sweep}, "csv", digits=3)))) == [
        ["x", "acc_mean", "acc_std", "acc_n", "acc_n_planned"],
        ["'=1+1", "-1.500", "0.707", "2", "3"],
        ["-5", "0.333", "", "1", "1"],
    ]


def test_text_comes_out_of_rendered_markdown_as_it_went_in():
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(render_report({"run": awkward()}))
    cells = [token.children for token in tokens if token.type == "inline"]
    texts = {children[0].content for children in cells if len(children) == 1 and children[0].type == "text"}
    assert texts >= {*AWKWARD, *(f"a&b={text}: acc_%" for text in AWKWARD)}


def test_latex_has_the_same_cells_and_escapes_text():
    latex = render_report({"run": two_by_two([-1, None])}, "latex")
    assert r"pets & \textbf{51.00 $\pm$ 1.41} & $-$1.00 (1/2) \\" in latex
    assert escape_latex(r"[5%_&\x] --é λ数") == r"{[}5\%\_\&\textbackslash{}x{]} -{}-\'{e} $\lambda${[}U+6570{]}"


def test_an_unknown_metric_is_refused_with_the_nearest():
    with pytest.raises(BadInput, match=r"no metric ac\. Did you mean acc\?"):
        table(two_by_two(), metrics=["ac"])
    with pytest.raises(BadInput, match="no numbers to report"):
        table(Sweep({"main": []}).add({}, [{}]))


@pytest.mark.heavy
def test_the_latex_compiles_and_a_large_table_fits_its_pages(tmp_path):
    letters = Sweep()
    for start in range(0x20, 0x500, 16):
        letters.add({"text": "".join(map(chr, range(start, start + 16)))}, [start])
    wide = Sweep(maximize="acc")
    for n in range(30):
        wide.add({"lr": n}, [n, n + 1], "oxford_flowers").add({"lr": n}, [50, None], "dtd")
    for name, sweeps in {"awkward": [awkward(), letters], "wide": [wide]}.items():
        body = "\n".join(render_report({"run": sweep}, "latex") for sweep in sweeps)
        (tmp_path / f"{name}.tex").write_text(latex_document(body), encoding="ascii")
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", name]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stdout
    assert not re.search("Overfull", (tmp_path / "wide.log").read_text(errors="replace"))
