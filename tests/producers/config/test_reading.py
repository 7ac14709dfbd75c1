import json
import math
from pathlib import Path

import numpy as np
import pytest

from labq.errors import BadInput
from producers.planning.kinds import plan_config
from tests.producers.helpers import RUN, arguments, keywords, plan, refusal

pytestmark = pytest.mark.usefixtures("project")

PLAIN = RUN + "grid:\n  who: [Zoë, b]\nseeds: [1]\n"
FORMS = {
    "bom": PLAIN.encode("utf-8-sig"),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "utf-16": PLAIN.encode("utf-16"),
    "utf-16 without a mark": PLAIN.encode("utf-16-be"),
    "document markers": f"---\n{PLAIN}---\n",
    "single value": PLAIN.replace("[1]", "1"),
    "tab after a colon": PLAIN.replace("seeds: ", "seeds:\t"),
    "empty key": PLAIN + "resources:\n",
    "merge key": RUN + "defaults: &d {who: [Zoë, b]}\ngrid: {<<: *d}\nseeds: [1]\n",
    "overridden merge": RUN + "x-old: &d {who: [c]}\ngrid: {<<: *d, who: [Zoë, b]}\nseeds: [1]\n",
    "folded command": PLAIN.replace(RUN, "command: >\n  python train.py \\\n  {args}\n"),
    "literal command": PLAIN.replace(RUN, "command: |\n  python train.py \\\n    {args}  # all\n"),
    "listed command": PLAIN.replace(RUN, "command: [python, train.py, {args}]\n"),
    "json": json.dumps({"command": "python train.py {args}", "grid": {"who": ["Zoë", "b"]}, "seeds": [1]}, indent="\t"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_config_means_the_same_however_it_is_saved(form):
    assert plan(FORMS[form]).jobs == plan(PLAIN).jobs


def test_json_keeps_characters_that_it_escapes_in_pairs():
    config = json.dumps({"command": "python train.py {args}", "params": {"mood": "a/😀", "lr": 1e-05}})
    assert arguments(plan(config)) == [["--mood", "a/😀", "--lr", "1e-05"]]


@pytest.mark.parametrize(
    ("spelt", "data"),
    [
        *[("1e-4", 1e-4), ("1.10", 1.1), ("007", 7), ("450_000", 450_000), ("0x1F", 31), ("-.inf", -math.inf)],
        *[("True", True), ("null", None)],
        *[(text, text) for text in ("off", "no", "12:30", "2024-01-02", "a b; c", "$(id)", "x/../y", "Zoë", "${HOME}")],
        pytest.param("9" * 5000, "9" * 5000, id="long"),
    ],
)
def test_a_value_reaches_a_command_as_typed_and_a_function_as_yaml_reads_it(spelt, data):
    grid = f"grid:\n  v:\n  - {spelt}\n"
    assert arguments(plan("command: python train.py {v} --v={v}\n" + grid)) == [[spelt, f"--v={spelt}"]]
    assert repr(keywords(plan("function: train.fit\n" + grid))) == repr([{"v": data}])


def test_lists_and_mappings_reach_a_function_whole():
    submission = plan("function: train.fit\ngrid: {v: [[1, '2'], {a: {b: 1e-3}}]}\nseeds: [4]\ndatasets: dtd")
    rest = {"seed": 4, "dataset": "dtd"}
    assert keywords(submission) == [{"v": [1, "2"], **rest}, {"v": {"a": {"b": 0.001}}, **rest}]


def test_a_config_from_python_may_hold_arrays_ranges_and_paths():
    grid = {"lr": np.array([0.1], dtype=np.float32)}
    submission = plan_config({"function": "train.fit", "grid": grid, "seeds": range(2), "params": {"p": Path("/d")}})
    assert keywords(submission) == [{"lr": 0.1, "p": "/d", "seed": seed} for seed in (0, 1)]
    with pytest.raises(BadInput, match=r"params\.p: a value of type object"):
        plan_config({"function": "train.fit", "params": {"p": object()}})


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("grid: {lr: [1, 2}\n", "line 2", "not valid YAML"),
        ("grid:\n\tlr: [1]\n", "line 3", "tab"),
        ("name: \u201cdigits\u201d\n", "line 2", "curly quotes"),
        ("name:\xa0a\nqueue: b\n", "line 2", "non-breaking"),
        ("```\n", "line 2", "Markdown"),
        ("metrics:\n  acc: accuracy: {}\n", "line 3", "needs quotes"),
        ("seeds: [1]\nseeds: [2]\n", "line 3", "duplicate key `seeds`: it is also on line 2"),
        ("---\nseeds: [1]\n", "line 2", "second YAML document"),
        ("params: {a: !!python/object/apply:os.getcwd []}\n", "line 2", "remove this tag"),
        ("params: &a {b: *a}\n", "line 2", "no finished anchor"),
        ("seed: [1]\n", "line 2: seed:", "Did you mean `seeds`?"),
        ("gpus: 1\n", "line 2: gpus:", "Did you mean `resources.gpus`?"),
        ("resources:\n  cpus: 1\n  gpu_memroy: 1GB\n", "line 4: resources.gpu_memroy:", "Did you mean `gpu_memory`?"),
        ("resources: {gpus: two}\n", "line 2: resources.gpus:", "whole number of at least 0, got `two`"),
        ("resources: {gpu_memory: 6}\n", "line 2: resources.gpu_memory:", "with its unit"),
        ("resources: {gpus: 2, gpu_ids: [0]}\n", "line 2: resources:", "needs 2 GPUs"),
        ("priority: hihg\n", "line 2: priority:", "Did you mean `high`?"),
        ("timeout: soon\n", "line 2: timeout:", "duration"),
        ("name: a/b\n", "line 2: name:", "letters, digits"),
        ("seeds:\n- 1\n- x\n", "line 4: seeds[1]:", "whole numbers"),
        ("grid: [1]\n", "line 2: grid[0]:", "expected a mapping"),
        ("grid:\n  lr: 1, 2\n", "line 3: grid.lr:", "write [1, 2]"),
        ("grid: {lr: []}\n", "line 2: grid.lr:", "empty"),
        ("env: {A: '${LABQ_NOT_SET}'}\n", "line 2: env.A:", "LABQ_NOT_SET is not set"),
        ("metrics: {a: 'accuracy'}\n", "line 2: metrics.a:", "must hold {} once"),
        ("metrics: {a: {regex: '('}}\n", "line 2: metrics.a.regex:", "regular expression"),
        ("metrics: {a: {file: ../x.json}}\n", "line 2: metrics.a.file:", "stays inside {out}"),
        ("mail: {to: me}\n", "line 2: mail.to:", "mail address"),
        ("mail: {to: me@lab.org, port: 25}\n", "line 2: mail.port:", "needs `host`"),
    ],
)
def test_a_mistake_is_named_with_its_file_line_and_key(text, place, words):
    message = refusal(RUN + text)
    assert message.startswith(f"cfg.yaml, {place}") and words in message


def test_a_file_that_is_no_config_is_refused():
    assert "key: value" in refusal("")
    assert "line 2: this is not UTF-8" in refusal(f"{RUN}name: Zoë\n".encode("latin-1"))
    with pytest.raises(BadInput, match=r"missing\.yaml: cannot be read"):
        plan_config("missing.yaml")


@pytest.mark.parametrize("entry", ["password:hunter2", "password: [hunter2]", "password: 'hunter2", "pasword: hunter2"])
def test_no_error_shows_a_password(entry):
    assert "hunter2" not in refusal(RUN + f"mail: {{to: me@lab.org, host: h, username: me, {entry}}}")


def test_size_nesting_and_aliases_are_limited():
    assert "over the limit of 4 MB" in refusal(RUN + "#" * 4_000_000)
    assert "more than 50 levels" in refusal(RUN + "params: {a: " + "[" * 5000 + "]" * 5000 + "}")
    laughs = "".join(f"x-{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(30))
    assert "with its aliases expanded" in refusal(RUN + "x-0: &a0 ha\n" + laughs)


def test_a_grid_past_a_million_jobs_is_refused_with_its_count_and_never_expanded():
    axes = "".join(f"  p{n}: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]\n" for n in range(12))
    assert "makes 3,000,000,000,000 jobs, and a run may have 1,000,000" in refusal(
        f"{RUN}seeds: [1, 2, 3]\ngrid:\n{axes}"
    )


def test_set_replaces_and_adds_keys():
    overrides = ["grid.optim.lr=[1e-3, 007]", "params.note=a: b #1", "seeds.0=5", "resources.gpus=2"]
    submission = plan(RUN + "grid: {optim.lr: [1]}\nseeds: [1]", *overrides)
    assert arguments(submission) == [["--optim.lr", lr, "--note", "a: b #1", "--seed", "5"] for lr in ("1e-3", "007")]
    assert submission.plan.stages["main"].resources.gpus == 2


@pytest.mark.parametrize("empty", ['""', "''", ""])
def test_set_gives_empty_text_as_text(empty):
    assert arguments(plan(RUN, f"params.x={empty}")) == [["--x", ""]]


def test_a_mistake_in_set_is_blamed_on_set():
    assert refusal(RUN, "retrys=1") == "--set: retrys: unknown key. Did you mean `retries`?"
    assert "dotted.key=value" in refusal(RUN, "retries")
    assert "is a list of 1" in refusal(RUN + "seeds: [1]", "seeds.3=1")
