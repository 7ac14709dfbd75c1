"""`labq init -- COMMAND`."""

import shlex
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from labq.errors import BadInput
from labq.model.commands import render_argv
from producers.commands.authoring import init
from producers.config.starter.from_command import draft_command
from tests.producers.helpers import places, plan


def drafted(*arguments):
    return CliRunner().invoke(init, ["-o", "-", *arguments], standalone_mode=False, catch_exceptions=False).stdout


def only_command(submission):
    (job,) = submission.jobs
    return [word.replace(f"/{job.name}", "OUT") for word in render_argv(submission.plan.work(job), places(job))]


@pytest.mark.parametrize(
    ("typed", "parameters"),
    [
        ("python train.py config/x.py --max_iters=20 --compile=False --lr 3e-4", "lr max_iters compile"),
        ("python train.py --seed 1 --total-timesteps 500 --no-cuda --layers 64 64 -t -0.5", "total_timesteps t"),
        ("python -u -m train optim.lr=3e-4 +tag=007 'dims=[1, 2]' '~aug' seed=3", "optim.lr tag dims"),
        ("uv run --python 3.12 train.py --config a.yaml --tag 'a b' --tag ''", "config_value tag tag_again"),
        ("torchrun --nproc_per_node 2 train.py --n null --fmt '{x}' '{y}' --v '${HOME}'", "n fmt v"),
        ("python -m torch.distributed.run --nnodes 1 -m train --seed random", "seed_value"),
        ("bash train.py 0.1 mnist", ""),
        ("""bash -c 'python train.py --lr 1 | awk "{print}"'""", ""),
    ],
)
def test_the_drafts_one_job_is_the_command_as_typed(project, typed, parameters):
    submission = plan(drafted("--", *shlex.split(typed)))
    assert only_command(submission) == shlex.split(typed)
    assert [*submission.plan.params_of(submission.jobs[0])] == parameters.split()
    assert submission.plan.own_workdir


@settings(max_examples=100, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.lists(st.sampled_from([*"{}$'\"\\ \n#=:,-.1a[é\u201c\x85~", "--lr", "--x", "x="])).map("".join)))
def test_any_arguments_come_through_unchanged(project, arguments):
    argv = ["python", "train.py", *arguments]
    assert only_command(plan(draft_command(argv).text().encode(), check_files=False)) == argv


def test_seeds_outputs_variables_and_outside_paths_become_what_labq_has_for_them(project):
    (project.parent / "data").mkdir()
    typed = "A='${b}' CUDA_VISIBLE_DEVICES=0 python train.py --seed 7 --out_dir=o --log-file l/a.txt --data ../data"
    submission = plan(drafted("--", typed))
    expected = "python train.py --seed 7 --out_dir=OUT --log-file OUT/a.txt --data /source/../data"
    assert only_command(submission) == expected.split()
    assert (submission.env, submission.jobs[0].seed.data, submission.notes) == ({"A": "${b}"}, 7, [])


def test_the_projects_own_python_is_named_from_the_project(project, monkeypatch):
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    assert "python:" not in drafted("train.py")
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/python").symlink_to(sys.executable)
    assert "\npython: .venv/bin/python\n" in drafted("train.py")
    assert plan(drafted("--", "python", "train.py")).plan.python == str(project / ".venv/bin/python")


def test_a_shell_script_is_a_command_only_after_the_dashes(project):
    Path("run.sh").write_text("python train.py $1\n")
    with pytest.raises(BadInput, match=r"labq init -- bash run\.sh"):
        drafted("run.sh")
    assert drafted("--", "./run.sh").startswith("command: ./run.sh\n")
    assert drafted("--", "train.py") == drafted("train.py")
    with pytest.raises(BadInput, match="names no program"):
        drafted("--", "A=1")


@pytest.mark.parametrize("name", ["wine", "010", "a b"])
def test_a_dataset_flag_becomes_the_axis_that_tables_average_over(project, name):
    argv = ["python", "train.py", "--dataset", name]
    submission = plan(drafted("--", *argv))
    assert only_command(submission) == argv and submission.jobs[0].dataset.text == name
    (project / "flags.py").write_text(f"parser.add_argument('--dataset', default={name!r})")
    assert plan(drafted("flags.py")).jobs[0].dataset.text == name
