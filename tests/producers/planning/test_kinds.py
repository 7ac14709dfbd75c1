"""Which kind of config this is, and what a verb says of another kind's."""

import pytest

from labq.errors import BadInput
from producers.planning.kinds import plan_config
from tests.producers.helpers import plan
from tests.recordings import write_cosypose_config

pytestmark = pytest.mark.usefixtures("project")

GRID = {"function": "train.fit", "params": {"lr": 1}}
RECORD = {"ds_dir": "ds", "function": "train.fit", "n_chunks": 2, "n_frames_per_chunk": 1}
WANDB = {"program": "train.py", "method": "grid", "parameters": {"lr": {"values": [1]}}}


@pytest.mark.parametrize(("config", "kind"), [(GRID, "grid"), (WANDB, "grid"), (RECORD, "record")])
def test_without_a_verb_the_keys_decide(config, kind):
    assert plan_config(config, check_files=False).plan.kind == kind


@pytest.mark.parametrize(
    ("config", "kind", "words"),
    [
        (RECORD, "grid", "Run it with `labq record`"),
        (RECORD, "train", "Run it with `labq record`"),
        (GRID, "record", "Run it with `labq grid`"),
        (WANDB, "record", "Run it with `labq grid`"),
        (GRID | {"ds_dir": "ds"}, "grid", "ds_dir: unknown key"),
        (RECORD | {"params": {}}, "record", "Did you mean `scene_kwargs`"),
        (RECORD | {"params": {}}, None, "Did you mean `scene_kwargs`"),
    ],
)
def test_another_kinds_config_names_its_verb_and_a_stray_key_names_itself(config, kind, words):
    with pytest.raises(BadInput, match=words):
        plan_config(config, kind=kind)


def test_cosyposes_config_is_known_for_a_recording(project):
    write_cosypose_config(project)
    with pytest.raises(BadInput, match="Run it with `labq record`"):
        plan_config("config.yaml", kind="grid")


def test_a_key_that_only_holds_an_anchor_makes_no_recording():
    assert plan("ds_dir: &data /data\nfunction: train.fit\nparams: {root: *data}").plan.kind == "grid"
