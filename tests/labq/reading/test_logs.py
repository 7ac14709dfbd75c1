import os
import subprocess
import sys

import pytest

from labq.reading.logs import MAX_LINE_CHARS, Tailer, last_error, tail
from labq.reading.parts import Part

FRAME = 'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n    main()\n'


@pytest.fixture
def log(tmp_path):
    def write(content):
        path = tmp_path / "log.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def test_the_tail_is_the_last_lines(log):
    path = log("".join(f"line {n}\n" for n in range(50_000)) + "\n\n")
    assert tail(path, 2) == "line 49998\nline 49999"
    assert tail(path, 30_000).splitlines() == [f"line {n}" for n in range(20_000, 50_000)]


def test_what_is_no_readable_file_has_an_empty_tail(tmp_path, log):
    os.mkfifo(tmp_path / "pipe")
    assert [tail(path) for path in (tmp_path / "none", tmp_path, tmp_path / "pipe", log(""))] == [""] * 4


def test_a_progress_bar_shows_its_last_drawing_and_hides_no_earlier_line(log):
    bar = "".join(f"\r{n}/100000 [=====>    ]" for n in range(100_001))
    assert tail(log(f"start\r\n{bar}\r   \r\ndone\r\n")) == "start\n100000/100000 [=====>    ]\ndone"


def test_nested_progress_bars_collapse_too(log):
    inner = "".join(f"\rbatch {n}\x1b[A\n" for n in range(500))
    assert tail(log(f"start\n\repoch 1\n{inner}done")) == "start\nepoch 1\nbatch 499\ndone"


def test_colours_and_controls_go_and_bad_bytes_are_replaced(log):
    assert tail(log(b"\x1b]0;title\x07\x1b[1;31mred\x1b[0m\x00\x08 \xff Zo\xc3\xab")) == "red \ufffd Zoë"


def test_an_endless_line_is_cut(log):
    text = tail(log("x" * 3_000_000 + "the end"))
    assert len(text) <= MAX_LINE_CHARS
    assert text.endswith("the end")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("assert False", "AssertionError"),
        ("raise ValueError('first\\nSecond: line')", "ValueError: first"),
        ("try: {}['a']\nexcept KeyError: raise OSError('later')", "OSError: later"),
        ("def f(:", "SyntaxError: invalid syntax"),
        ("class A:\n def __del__(self): 1 / 0\na = A()\nraise KeyError('real')", "KeyError: 'real'"),
        (
            "import argparse; argparse.ArgumentParser('train.py').parse_args(['--lr'])",
            "train.py: error: unrecognized arguments: --lr",
        ),
        ("print('Warning: error rate 3'); raise SystemExit(1)", None),
    ],
)
def test_the_last_error_is_what_python_died_of(log, code, expected):
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert last_error(log(done.stdout)) == expected


def test_the_error_of_a_rank_wins_over_that_of_its_launcher(log):
    rank = "".join(f"[rank1]: {line}\n" for line in f"{FRAME}RuntimeError: out of memory".splitlines())
    launcher = f"{FRAME}torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n=====\n"
    assert last_error(log(rank + launcher)) == "RuntimeError: out of memory"


def test_the_last_error_is_bounded(log):
    assert len(last_error(log(f"{FRAME}ValueError: {'x' * 5000}\n"))) <= 300
    assert last_error(log(f"{FRAME}ValueError: {'x' * 500_000}\n")).startswith("ValueError: xxx")


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (
            "Could not override 'lrr'.\nTo append to your config use +lrr=1\n    full_key: lrr",
            "Could not override 'lrr'.",
        ),
        (
            "In 'config': Could not find 'optim/sdg'\n\nAvailable options in 'optim':\n\tsgd",
            "In 'config': Could not find 'optim/sdg'",
        ),
        (f"Error executing job with overrides: []\n{FRAME}KeyError: 3\nCould not find it", "KeyError: 3"),
    ],
)
def test_hydras_complaint_is_the_last_error_though_it_has_no_traceback(log, said, expected):
    end = "\n\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n"
    assert last_error(log(said + end)) == expected


def test_lightning_clis_complaint_is_an_error_and_what_only_resembles_one_is_not(log):
    assert (
        last_error(log("usage: cli.py\nerror: unrecognized arguments: --lrr\n"))
        == "error: unrecognized arguments: --lrr"
    )
    assert last_error(log("Could not find a checkpoint, so starting anew\nerror: 0.25\n")) is None
    assert last_error(log(f"{FRAME}KeyError: 3\nerror: Recipe `train` failed\n")) == "KeyError: 3"


def test_a_tailer_gives_each_byte_once(tmp_path):
    tailer = Tailer(log := tmp_path / "log.txt")
    assert list(tailer.new_bytes()) == []
    log.write_bytes(b"one\n2")
    assert list(tailer.new_bytes()) == [b"one\n2"]
    log.write_bytes(b"one\n20%")
    assert list(tailer.new_bytes()) == [b"0%"]


def test_a_line_that_is_longer_than_the_budget_does_not_stop_a_follower(tmp_path):
    (log := tmp_path / "log.txt").write_bytes(b"x" * 300_000 + b"\nloss: 1\rlo")
    assert Part(log, 0, log.stat().st_size).whole_lines(1000).end == log.stat().st_size - 2
