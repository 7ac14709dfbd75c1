import math

import pytest

from labq.reading import files as metric_files
from labq.reading.files import Keyed, Unreadable, keys_in
from labq.reading.parts import Part


def numbers_in(part, key):
    return (value for _, value in Keyed(key).read(part))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("content", "key", "numbers"),
    [
        ('{"macro": {"f1": 0.5}}', "macro.f1", [0.5]),
        ('{\n "macro avg": {\n  "f1-score": 1\n }\n}\n', "macro avg.f1-score", [1]),
        ('{"map@0.5": {"a.b": 2}}', "map@0.5.a.b", [2]),
        ('{"loss": [3, 2, null, 1]}', "loss", [3, 2, 1]),
        ('{"loss": [3, 2, 1]}', "loss.-2", [2]),
        ('{"history": [{"loss": 3}, {"acc": 9}, {"loss": 1}]}', "history.loss", [3, 1]),
        ('[\n{"f1": 1},\n{"f1": 2}\n]', "f1", [1, 2]),
        ('{"f1": "82.5%"}', "f1", [82.5]),
        ('{"f1": -Infinity}', "f1", [-math.inf]),
        ('{"f1": 1}{"f1": 2}', "f1", [1, 2]),
        ('{\n"f1": 1\n}\n{\n"f1": 2\n}', "f1", [1, 2]),
        ('{"f1": 1}\r\n\r\n{"other": 5}\r\nsaved!\r\n{"f1": 2}\r\n{"f1": 3', "f1", [1, 2]),
        ('{\n "f1": 1,\n "runs":\n [\n  {"f1": 2}\n ]\n}', "f1", [1]),
        ('{"f1": 1}'.encode("utf-8-sig"), "f1", [1]),
        ('{"é": 1}'.encode("utf-16"), "é", [1]),
        ('{"f1": 1}\n{"f1": 2,}\n', "f1", [1, 2]),
        ('{\n "f1": 1,\n}\n', "f1", [1]),
        ("{'f1': 1, 'best': True, 'loss': nan}\n{'f1': np.float64(0.5)}\n", "f1", [1, 0.5]),
        ("{'f1': tensor(0.25, device='cuda:0')}\n{'f1': -inf}", "f1", [0.25, -math.inf]),
        ("", "f1", []),
    ],
)
def test_json_and_json_lines_are_read_as_scripts_write_them(write, content, key, numbers):
    assert list(numbers_in(Part(write("m.json", content)), key)) == numbers


@pytest.mark.parametrize(
    "content",
    [
        "epoch,acc\n1,0.5\n2,0.75\n",
        "acc\n0.5\n0.75",
        "\ufeffacc,epoch\r\n0.5,1\r\n\r\n0.75,2\r\n,\r\n",
        "epoch\tacc\n1\t0.5\n2\t0.75\n".encode("utf-16"),
        "sep=;\nepoch;acc\n1;0,5\n2;0,75\n",
        'Results, March\n\n"epoch","acc"\n"1","5e-1"\n"2","tensor(0.75, device=\'cuda:0\')"\n',
        "   epoch,     Acc \n       1,     0.5\n       2,    0.75\n",
        "# epoch,acc\n1,0.5\n# restarted,twice\n2,0.75\n",
        "epoch,acc,loss\n1,0.5,\n1,,9\nepoch,acc,loss\n2,0.75,\n3,N/A,\n4",
        "metric,value\nloss,9\nacc,0.5\nacc,0.75\n",
        b"note,acc\ncaf\xe9,0.5\nx,0.75\n",
    ],
)
def test_csv_is_read_as_scripts_and_spreadsheets_write_it(write, content):
    assert list(numbers_in(Part(write("m.csv", content)), "acc")) == [0.5, 0.75]


def test_the_content_decides_where_the_name_does_not(write):
    assert list(numbers_in(Part(write("log.txt", '{"acc": 1}\n{"acc": 2}\n')), "acc")) == [1, 2]
    assert list(numbers_in(Part(write("scores", "acc,loss\n1,2\n")), "acc")) == [1]


@pytest.mark.parametrize(
    ("name", "content", "problem", "detail"),
    [
        ("m.json", '{\n"acc": 1,\n"loss"', "not valid JSON", "line 3"),
        ("m.json", '{"acc": {"top1": 1}}', "other than a number", "top1"),
        ("m.jsonl", '{"acc": 1}\n{"acc": 2 "loss": 3}\n', "line that is not valid JSON", '"acc": 2'),
        ("m.json", '{"acc": true}', "other than a number", "true"),
        ("m.json", "[" * 200_000, "nested too deeply", "file of their own"),
        ("m.csv", "epoch,acc\n1,0.5\n2,failed\n", "other than a number", "failed"),
        ("m.csv", "epoch;acc\n1;1,234\n", "two ways", "1,234"),
    ],
    ids=lambda item: item[:20],
)
def test_what_cannot_be_read_is_refused_and_not_guessed(write, name, content, problem, detail):
    with pytest.raises(Unreadable) as caught:
        list(numbers_in(Part(write(name, content)), "acc"))
    assert problem in caught.value.problem
    assert detail in caught.value.detail


def test_only_a_single_document_has_a_limit_on_its_size(write, monkeypatch):
    monkeypatch.setattr(metric_files, "MAX_DOCUMENT_CHARS", 100)
    assert sum(numbers_in(Part(write("m.jsonl", '{"acc": 1}\n' * 50)), "acc")) == 50
    with pytest.raises(Unreadable, match="too large"):
        list(numbers_in(Part(write("m.json", "[\n" + "1,\n" * 50 + "1]")), "acc"))


def test_a_file_tells_its_keys(write):
    assert keys_in(write("m.json", '{"a": {"b": 1}, "c": [{"d": 1}, {"d": 2}]}')) == ["a.b", "c.d"]
    assert keys_in(write("m.csv", "title\nepoch;loss\n1;2\n")) == ["epoch", "loss"]
