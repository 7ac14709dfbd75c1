"""Which Python a config without `python` gets."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from producers.planning.interpreter import project_python
from tests.environments import make_environment
from tests.producers.helpers import plan

RUN = "command: python train.py"


@pytest.fixture(autouse=True)
def _in_labqs_environment(project, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    "config",
    [
        RUN,
        "command: python -u -m pkg",
        "command: python {script}\ngrid: {script: [train.py]}",
        "command: python -c 'import ours'",
        "command: bash scripts/run.sh",
        "command: env A=1 sh -c 'python train.py | cat'",
        "command: ours-cli",
        "function: pkg.model.fit",
        "function: ours.os.getcwd",
        "trainer: pkg.model.fit",
        "{scene_cls: pkg.model.fit, ds_dir: data, n_chunks: 1, n_frames_per_chunk: 1}",
        "{program: train.py, method: grid, parameters: {x: {values: [1]}}}",
    ],
)
def test_the_projects_environment_runs_what_only_it_can(config):
    python = make_environment(".venv", ours="1", torch="1")
    Path(".venv/bin/ours-cli").touch(0o755)
    write({"train.py": "from pkg import model", "pkg/__init__.py": "", "pkg/__main__.py": "from . import model"})
    write({"pkg/model.py": "def fit():\n    from .deep import x", "pkg/deep.py": "import ours.sub as x"})
    write({"scripts/run.sh": 'python "$ROOT/train.py"'})
    made = plan(config)
    assert (made.plan.python, made.plan.python_on_path, made.notes) == (python, True, [])
    assert python in made.config_text


@pytest.mark.parametrize(
    ("code", "difference"),
    [
        ("import json, labq", None),
        ("import ours, numpy", None),  # neither has all
        ("import click, numpy", None),  # only labq's would do
        ("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import ours", None),
        ("import yaml", None),
        ("import click", f"it has click 0.1, not {version('click')}"),
        ("try:\n    import ours\nexcept ImportError:\n    ours = None", "it has ours"),
    ],
)
def test_labqs_stays_otherwise_with_a_note_only_if_the_other_would_differ(code, difference):
    python = make_environment(".venv", ours="1", click="0.1")
    site = next(Path(".venv").glob("lib/*/site-packages"))
    (site / "yaml").symlink_to(Path(__import__("yaml").__file__).parent)
    write({"train.py": code})
    made = plan(RUN)
    assert made.plan.python == sys.executable
    assert [difference in note for note in made.notes] == ([True] if difference else [])
    if difference:
        followed = plan(f"{RUN}\n{made.notes[0].split('`')[1]}")
        assert (followed.plan.python, followed.notes) == (python, [])


def test_python_in_the_config_wins():
    make_environment(".venv", ours="1")
    write({"train.py": "import ours"})
    assert plan(f"{RUN}\npython: {sys.executable}").plan.python == sys.executable


def test_condas_base_is_only_a_last_resort(project, monkeypatch):
    base = make_environment("../conda", ours="1", click="0.1")
    monkeypatch.setenv("CONDA_PREFIX", str(project.parent / "conda"))
    monkeypatch.setenv("CONDA_DEFAULT_ENV", "base")
    write({"train.py": "import click"})
    assert (project_python(project), plan(RUN).notes) == (None, [])
    write({"train.py": "import ours"})
    assert os.path.samefile(Path(plan(RUN).plan.python).parent, Path(base).parent)
    own = make_environment(".venv", ours="1")
    assert plan(RUN).plan.python == str(project_python(project)) == own


def test_a_shell_script_keeps_the_python_of_the_submitters_path(project, monkeypatch):
    python = make_environment(project.parent / "env", click="0.1")
    write({"train.py": "import click", "run.sh": "python train.py"})
    monkeypatch.setenv("PATH", f"{Path(python).parent}:{os.environ['PATH']}")
    assert not plan("command: bash run.sh").plan.python_on_path
    monkeypatch.setenv("VIRTUAL_ENV", str(project.parent / "env"))
    made = plan("command: bash run.sh")
    assert (made.plan.python, made.notes) == (python, [])


def test_a_launcher_of_another_environment_is_pointed_out(project, monkeypatch):
    make_environment(".venv")
    write({"tools/torchrun": f"#!{sys.executable}\n"})
    Path("tools/torchrun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project}/tools:{os.environ['PATH']}")
    assert plan("command: torchrun train.py").notes == []
    assert "a Python of its own" in plan("command: torchrun train.py\npython: .venv/bin/python").notes[0]


def test_with_no_other_environment_no_process_is_started(monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    assert plan(RUN).plan.python == sys.executable


@pytest.mark.parametrize(("ddp", "needs_torch"), [("", False), ("ddp: 2", True)])
def test_a_function_in_a_group_needs_torch_though_it_imports_none(ddp, needs_torch):
    make_environment(".venv", torch="0.1")
    write({"model.py": "def fit(): pass"})
    assert any("torch 0.1" in note for note in plan(f"function: model.fit\n{ddp}").notes) == needs_torch
