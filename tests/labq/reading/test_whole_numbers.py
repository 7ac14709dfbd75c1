"""A metric is the number that the job meant, or else labq says why it is not."""

import io
import logging

import pytest
from rich.console import Console
from rich.logging import RichHandler
from rich.table import Table

from labq.model.paths import JobDir
from labq.model.spec import Metric, Stage
from labq.reading.metrics import read_metrics
from labq.reading.sources import Sources

FORMS = [{"text": "x: {}"}, {"regex": r"x: (\S+)"}, {"regex": r"x: ([\d.]+)"}]


@pytest.fixture
def read(tmp_path):
    """The value or the cause of its absence, and the codes of the notices."""
    job = JobDir(tmp_path / "job")
    attempt = job.begin_attempt(1)

    def read(content, **keys):
        (job.out / keys["file"] if "file" in keys else attempt.log).write_text(content, encoding="utf-8")
        reading = read_metrics(Sources(Stage(metrics=[Metric("m", **keys)]), attempt, [job.out], is_complete=True))
        value = reading.missing[0].cause.text if reading.missing else reading.values["m"]
        return value, *(notice.code for notice in reading.notices)

    return read


@pytest.mark.parametrize(
    ("printed", "number"),
    [
        ("0:01:23.50", 83.5),
        ("1:23.50", 83.5),
        ("01:00:05,250", 3605.25),
        ("1m23.5s", 83.5),
        ("1.5e-05", 1.5e-05),
        ("0.5, acc: 3", 0.5),
        ("0.5,0.7", 0.5),
        ("0.9.", 0.9),
        ("12.5s", 12.5),
        ("12.5/s", 12.5),
        ("3.2GB", 3.2),
        ("0.93+-0.01", 0.93),
        ("0.25-1.ckpt", 0.25),
        ("0.5... Val: 7", 0.5),
        ("3: done", 3),
        ("0.9 K = 5", 0.9),
    ],
)
def test_a_number_is_read_to_its_end(read, printed, number):
    assert [read(f"x: 7\nx: {printed}\n", **form) for form in FORMS] == [(number,)] * 3


@pytest.mark.parametrize(
    "printed", ["1:23", "0.93…", "0.9...", "3...", "1.5e-…", "95/100", "1.2k", "11.7M", "2024-01-05", "0x1f", "2x10^5"]
)
def test_a_number_that_is_cut_short_is_refused_where_it_counts(read, printed):
    for form in FORMS:
        assert "cut short" in read(f"x: 7\nx: {printed}\n", **form)[0]
        assert "cut short" in read(f"x: {printed}\nx: 7\n", keep="max", **form)[0]
        assert read(f"x: {printed}\nx: 7\n", **form) == (7,)


@pytest.mark.parametrize(
    ("log", "keys", "number"),
    [
        ("right 95/100", {"text": "right {}/"}, 95),
        ("right 95/100", {"regex": r"right (\d+)/"}, 95),
        ("right 95/100", {"regex": r"right (\d+)(?=/)"}, 95),
        ("Epoch 3/10", {"text": "Epoch {}"}, 3),
        ("size 11.7M", {"text": "size {}M"}, 11.7),
        ("took 2 days, 0:00:01", {"text": "took {}"}, 172801),
        ("took 5m 12s", {"text": "took {}"}, 312),
        ("0:01:23 elapsed", {"text": "{} elapsed"}, 83),
        ("3,0.5,9", {"regex": r"^(\d+)"}, 3),
        ("t\n0:01:23.5\n", {"file": "m.csv", "key": "t"}, 83.5),
    ],
)
def test_a_pattern_may_say_where_its_number_ends(read, log, keys, number):
    assert read(log, **keys) == (number,)


@pytest.mark.parametrize(
    ("log", "keys"),
    [
        ("3/10 right", {"text": "{} right"}),
        ("1e-05 loss", {"regex": r"([\d.]+) loss"}),
        ("-0.5 reward", {"regex": r"([\d.]+) reward"}),
        ("n 1,234.5", {"regex": r"n ([\d.]+)"}),
        ("size 11.7 M", {"text": "size {}"}),
    ],
)
def test_a_piece_of_a_number_is_refused(read, log, keys):
    assert "cut short" in read(log, **keys)[0]


@pytest.mark.parametrize("style", ["handler", "bare handler", "log", "print"])
@pytest.mark.parametrize("message", ["{} val accuracy: 0.9312 done", "{},val_accuracy=0.9312"])
def test_a_line_is_read_wherever_rich_wraps_it(read, style, message):
    label = "val accuracy: " if " " in message else "val_accuracy="
    for length in range(1, 90 if " " in message or style != "print" else 50):
        console = Console(file=io.StringIO(), width=80)
        handler = RichHandler(console=console, show_time=style == "handler", show_path=style == "handler")
        for line in (f"{label}0.5", message.format(("abcd " * 20 if " " in message else "a" * 99)[:length].strip())):
            if "handler" in style:
                handler.emit(logging.LogRecord("t", logging.INFO, "train.py", 7, line, (), None))
            else:
                getattr(console, style)(line)
        log = console.file.getvalue()
        assert read(log, text=label + "{}") == read(log, regex=label + r"([\d.]+)") == (0.9312,), log


def test_a_regex_that_was_written_for_the_wrapped_form_still_matches(read):
    log = f"INFO     {'epoch 1 accuracy:':60} train.py:7\n         {'0.93':71}\n"
    assert read(log, regex=r"accuracy:.*\n +(\S+)") == (0.93,)


def test_a_cell_that_rich_has_shortened_is_refused(read):
    table, console = Table("name", "value"), Console(file=io.StringIO(), width=24)
    table.add_row("accuracy", "0.93123456789123456")
    console.print(table)
    assert "COLUMNS" in read(console.file.getvalue(), text="accuracy {}")[0]


@pytest.mark.parametrize("last", ["None", "n/a", "failed", "", "\n0.93", "82,3", "[0.1, 0.2]", "…"])
@pytest.mark.parametrize(
    "keys", [{"text": "acc: {}"}, {"regex": r"acc:\s([\d.]+)$"}, {"text": "acc: {}", "keep": "max"}]
)
def test_an_earlier_value_does_not_stand_in_for_the_last_in_silence(read, last, keys):
    assert read(f"epoch 9 acc: 0.5\nepoch 10 acc: {last}\nbye\n", **keys) == (0.5, "unread_value")


def test_a_regex_that_cannot_match_the_last_value_is_remarked_on(read):
    for last in ("nan", "-3.5"):
        assert read(f"loss: 0.5\nloss: {last}\n", regex=r"loss: ([\d.]+)") == (0.5, "unread_value")


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        ("acc: {}", "Plotting acc: done"),
        ("acc: {}", "acc: higher is better"),
        ("acc: {}", "Per-class acc:\n0 0.9\n1 0.8"),
        ("acc {}", "epoch  loss  acc\n1  0.3  0.9"),
        ("acc {}", f"{'epoch':77}acc\n1  0.3  0.9"),
        ("acc {}", "acc did not improve"),
        ("acc {}", "accuracy None"),
        ("acc: {} (test)", "acc: 0.7 (train)"),
    ],
)
def test_a_heading_or_a_sentence_with_the_label_is_no_cause_for_a_remark(read, text, mention):
    assert read(f"{text.format(0.5)}\n{mention}\n", text=text) == (0.5,)


def test_the_best_value_is_remarked_on_if_it_passes_over_nan(read):
    assert read("x: 2\nx: nan\n", text="x: {}", keep="min") == (2, "nan_passed_over")
    assert read("x: nan\nx: 2\n", text="x: {}") == (2,)


@pytest.mark.parametrize("rows", ["n,m\n1,0.3\n2,9,0.5\n", "m\n0,5\n", "m,1\nm,0,5\n", "n,m,z\na,7,0.5,1\n"])
def test_a_row_that_is_wider_than_its_header_is_refused(read, rows):
    assert "more cells than its header" in read(rows, file="m.csv")[0]


@pytest.mark.parametrize(
    "rows",
    ["n,m\n1,0.5,\n", "m,note\n0.5,slow, but sound\n", "n,m\n1,9,9\n2,0.5\n", "n,m\n1,0.3\nn,extra,m\n2,9,0.5\n"],
)
def test_a_row_whose_cell_is_certain_is_read(read, rows):
    assert read(rows, file="m.csv") == (0.5,)
