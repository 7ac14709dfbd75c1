import json
import math
import re
from contextlib import suppress

import pytest
import yaml
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from labq.errors import BadInput
from producers.planning.kinds import plan_config
from tests.producers.helpers import arguments, config_files, keywords, plan

pytestmark = pytest.mark.usefixtures("project")

quick = settings(max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))

AWKWARD = ["1e-3", "007", "off", "null", "", " ", "a: b", "#", "<<", "=", "{out}", "\xa0x", "\u201cx", "a\n", " a\nb"]
texts = st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)
scalars = texts | st.integers() | st.floats(allow_nan=False) | st.booleans() | st.none()
values = st.recursive(scalars, lambda v: st.lists(v, max_size=2) | st.dictionaries(texts, v, max_size=2), max_leaves=4)
columns = st.lists(values, min_size=1, max_size=3, unique_by=lambda value: json.dumps(value, sort_keys=True))
grids = st.dictionaries(st.sampled_from(["lr", "a.b", "Big", "é"]), columns, max_size=3)


@seed(1)
@quick
@given(grids, st.lists(st.integers(0, 9), min_size=1, max_size=2, unique=True))
def test_any_grid_gives_each_combination_once_and_its_stored_config_the_same_jobs(grid, seeds):
    submission = plan_config({"function": "train.fit", "grid": grid, "seeds": seeds}, check_files=False)
    count = math.prod(map(len, grid.values())) * len(seeds)
    assert len({job.name.lower() for job in submission.jobs}) == len({job.id for job in submission.jobs}) == count
    calls = keywords(submission)
    assert len(set(map(repr, calls))) == len(calls) == count
    assert all(repr(call[name]) in map(repr, grid[name]) for call in calls for name in grid)
    assert plan(submission.config_text.encode(), check_files=False).jobs == submission.jobs


@seed(2)
@quick
@given(texts, st.booleans())
def test_any_text_in_a_json_config_is_exactly_one_argument(text, is_ascii):
    config = json.dumps({"command": "python train.py {v} x{v}", "params": {"v": text}}, ensure_ascii=is_ascii)
    assert arguments(plan(config.encode(), check_files=False)) == [[text, f"x{text}"]]


@seed(3)
@quick
@given(values, st.sampled_from([("t.yaml", yaml.safe_load), ("t.json", json.loads)]))
def test_any_value_is_read_back_from_a_template(value, form):
    template = {"file": form[0], "text": '{"a": {"b": 0}}'}
    submission = plan_config({"command": "python train.py {config}", "template": template, "params": {"a.b": value}})
    assert json.dumps(form[1](*config_files(submission))) == json.dumps({"a": {"b": value}})


KEYS = """command function grid zip params exclude seeds datasets metrics stages harmonic maximize template args_style
name output source snapshot python env resources timeout mail after file text regex extra to gpu_ids gpus""".split()  # noqa: SIM905
keys = st.sampled_from(KEYS)
junk = st.recursive(scalars, lambda v: st.lists(v, max_size=2) | st.dictionaries(keys, v, max_size=2), max_leaves=4)


@seed(4)
@settings(quick, max_examples=300)
@given(keys, junk)
def test_any_value_under_any_key_is_planned_or_refused_with_its_line(key, value):
    config = yaml.safe_dump({"command": "python train.py {args}", key: value})
    try:
        assert plan(config.encode(), check_files=False).jobs
    except BadInput as error:
        assert re.match(r"cfg\.yaml, line \d+: ", str(error))


@seed(5)
@settings(quick, max_examples=200)
@given(st.data())
def test_a_damaged_file_is_planned_or_refused_but_never_crashes(data):
    raw = bytearray(
        b'command: python train.py "{a}"\ngrid: &g\n  a: [1, {b: 2}]\nx-g: {<<: *g}\nmetrics: {m: "m {}"}\n'
    )
    edits = st.tuples(st.integers(0, len(raw) - 1), st.sampled_from(b"\0\t\n\r !\"#%&'*,-:>?[\\]{|}\xff"))
    for index, byte in data.draw(st.lists(edits, min_size=1, max_size=3)):
        raw[index] = byte
    with suppress(BadInput):
        assert plan(bytes(raw), check_files=False).jobs
