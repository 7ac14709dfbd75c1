import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from labq.model.values import Value
from producers.config.reader import read_yaml
from results.yaml_writer import read_written, write_yaml

TEXTS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"))
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS,
    lambda items: st.lists(items, max_size=3) | st.dictionaries(TEXTS, items, max_size=3),
    max_leaves=8,
)


@given(DATA)
@example(["1e-3", "007", "0o7", "off", "", "null", "\u201cquoted\u201d", "two\nlines\n", math.inf, {"<<": 1}])
def test_the_config_reader_finds_the_values_that_were_written(data):
    text = write_yaml({"key": Value.of(data)})
    assert read_yaml(text, "test").value().data == {"key": data}
    assert write_yaml(read_written(text.encode())) == text


@pytest.mark.parametrize("text", ["a: [1e-3, 007, 'off', 1_000, .inf, ~]\n", "a: ['1e-3', '007', 'true']\n"])
def test_a_value_that_was_read_keeps_its_spelling(text):
    assert write_yaml(read_written(text.encode())) == text


def test_a_number_keeps_its_spelling():
    assert write_yaml({"lr": Value(["1e-3", "007"], [0.001, 7])}) == "lr: [1e-3, 007]\n"
