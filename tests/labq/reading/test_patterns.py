import math
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from labq.reading import patterns
from labq.reading.hints import nearest_lines
from labq.reading.parts import Part
from labq.reading.patterns import Pattern

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def find(tmp_path_factory):
    path = tmp_path_factory.mktemp("patterns") / "log.txt"

    def find(content, text=None, regex=None):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        pattern = Pattern.of_text(text) if text else Pattern.of_regex(regex)
        return [
            number
            for window in pattern.search(Part(path, encoding="utf-8"))
            for number in window
            if type(number) is float
        ]

    return find


@pytest.mark.parametrize(
    ("printed", "number"),
    [
        ("-7.5e-05", -7.5e-05),
        ("12e2", 1200),
        ("82.3%", 82.3),
        (".5", 0.5),
        ("+3.", 3),
        ("0.25.", 0.25),
        ("0.25, acc: 9", 0.25),
        ("0.25]", 0.25),
        ("   7", 7),
        ("1,234,567.5", 1234567.5),
        ("450_000", 450000),
        ("\u22120.5", -0.5),
        ("inf", math.inf),
        ("-Infinity", -math.inf),
        ("'0.25'", 0.25),
        ("[0.25]", 0.25),
        ("tensor(0.25, device='cuda:0')", 0.25),
        ("tensor([2.5000e-01], grad_fn=<AddBackward0>)", 0.25),
        ("tensor(1.)", 1),
        ("np.float64(0.25)", 0.25),
        ("np.int64(-3)", -3),
        ("Array(0.25, dtype=float32)", 0.25),
        ("tf.Tensor(0.25, shape=(), dtype=float32)", 0.25),
        ("\x1b[1;36m0.25\x1b[0m", 0.25),
    ],
)
def test_a_number_is_read_whole(find, printed, number):
    assert find(f"loss: {printed}\n", text="loss: {}") == [number]
    assert find(f"loss: {printed}\n", regex=r"loss: +(\S+)") == [number]


@pytest.mark.parametrize("printed", ["nan", "NaN", "-nan", "tensor(nan)", "np.float32(nan)"])
def test_nan_is_a_number(find, printed):
    assert math.isnan(*find(f"loss: {printed}", text="loss: {}"))


@pytest.mark.parametrize("printed", ["info", "nano", "1.2.3", "82,3", "tensor([0.1, 0.2])", "None", "\n5"])
def test_a_part_of_something_else_is_no_number(find, printed):
    assert find(f"loss: {printed}\n", text="loss: {}") == []


def test_a_name_does_not_match_the_end_of_a_longer_one(find):
    log = "val_loss: 7 val/loss: 7 val-loss: 7 val.loss: 7 mseloss: 7 [loss: 1] INFO:loss: 2 Testing...loss: 3"
    assert find(log, text="loss: {}") == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "log", "numbers"),
    [
        ("accuracy: {}%", "accuracy: 1\naccuracy: tensor(2.5)%", [2.5]),
        ("loss: {}.", "loss: 0.25 loss: 5.", [5]),
        ("* Acc@1 (top) {}", "* Acc@1\t(top)   7.5", [7.5]),
        ("test_acc {}", "┃ test_acc ┃ Loader 0 ┃\n│  test_acc  │  0.5  │\n| test_acc | 7 |", [0.5, 7]),
        ("accuracy {}", "accuracy 0.93\nsaved the best accuracy | 120 epochs | done", [0.93]),
        ("top1 {}", "top15 3 top1 4", [4]),
        ("{} acc", "top-1 acc, 3 accents, -0.5 acc", [-0.5]),
        ("précision : {} %", "précision : 82.5 %", [82.5]),
    ],
)
def test_the_text_around_the_number_is_literal(find, text, log, numbers):
    assert find(log, text=text) == numbers


def test_a_regex_sees_lines_and_gives_the_group_that_took_part(find):
    assert find("a=1\r\nxa=2\rb=3\r", regex=r"^(?:a=(\d)|b=(\d))$") == [1, 3]
    assert find("x 1.5 y", regex=r"[\d.]+") == [1.5]


def test_a_number_is_read_whole_wherever_a_window_ends(find):
    piece = "val_loss: 9 loss: \x1b[1m-123.456e-7\x1b[0m val_loss: 9 "
    for edge in (patterns.WINDOW_BYTES, patterns.WINDOW_BYTES + patterns.OVERLAP_BYTES):
        for shift in range(len(piece) + 1):
            log = " " * (edge - shift) + piece + " " * 20_000
            assert set(find(log, text="loss: {}")) == {-123.456e-7}


def test_a_huge_log_with_no_line_break_is_searched_in_constant_memory(tmp_path):
    path = tmp_path / "log.txt"
    with open(path, "wb") as file:
        file.write(b"loss: 1.5 ")
        file.truncate(200 << 20)
    tracemalloc.start()
    try:
        assert list(Pattern.of_text("loss: {}").search(Part(path), backwards=True)) == [[1.5]]
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@SEEDED
@given(
    number=st.floats(allow_nan=False),
    style=st.sampled_from(["", ".3f", ".4e", "g", "+12.2E", ",.1f"]),
    wrapper=st.sampled_from(["#", "tensor(#)", "tensor(#, device='cuda:1')", "np.float32(#)", "\x1b[32m#\x1b[0m"]),
    noise=st.binary(max_size=40).filter(lambda noise: b"loss" not in noise and b"\x1b" not in noise),
    gap=st.sampled_from([b"\n", b"\r" * 3000, b"\r\n", b" ", b"\xff\xfe"]),
)
def test_any_printed_number_comes_back_from_any_noise(find, number, style, wrapper, noise, gap):
    printed = format(number, style)
    line = "loss: " + wrapper.replace("#", printed.strip() if "(" in wrapper else printed)
    log = gap.join([noise, line.encode(), b"val_loss: 7", noise])
    assert find(log, text="loss: {}") == [float(printed.replace(",", ""))]


@SEEDED
@given(text=st.text(max_size=12).filter(lambda text: "{}" not in text), log=st.binary(max_size=60))
def test_any_text_makes_a_pattern_that_gives_only_numbers(find, text, log):
    assert all(isinstance(number, float) for number in find(log, text=f"{text}{{}}{text}"))


def test_the_nearest_lines_are_those_that_a_typo_missed(tmp_path):
    path = tmp_path / "log.txt"
    path.write_text("loading\n" + "".join(f"Accuracy = {n}%\nstep {n}\n" for n in range(100)) + "saved\n")
    assert nearest_lines(path, "acuracy: {}%") == ["Accuracy = 99%"]
    assert nearest_lines(path, "bleu: {}") == ["Accuracy = 99%", "step 99", "saved"]
