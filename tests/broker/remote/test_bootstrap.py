"""labq gets onto a host that has a shell and some Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from broker.remote.environments import survey
from broker.remote.environments.bootstrap import install_labq
from broker.remote.layout import HostPaths
from labq.errors import MachineFault
from tests.copies import shell


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Gives a shell whose only Python is this one."""
    monkeypatch.setenv("LABQ_HOME", str(tmp_path / "home"))

    def with_python(python):
        (folder := tmp_path / "bin").mkdir()
        for name in ("sh", "cat", "touch", "ldd"):
            (folder / name).symlink_to(shutil.which(name))
        if python:
            (folder / "python3").symlink_to(python)
        return shell(str(folder))

    return with_python


def test_a_worker_runs_from_the_copy_which_has_no_torch_and_is_made_once(host, bare, tmp_path):
    run, paths = host(os.path.realpath(sys.executable)), HostPaths(tmp_path / "it's here")
    python = install_labq(run, paths, print)
    names = {path.name for path in paths.environments.glob("*/lib/*/site-packages/*")}
    assert "celery" in names
    assert not names & {"torch", "numpy", "scipy", "matplotlib", "flower", "producers"}
    run.commands.clear()
    assert (install_labq(run, paths, print), len(run.commands)) == (python, 1)
    bare.wait_for(bare.spawn(python, "-m", "celery", "-A", "workers", "worker", "-Q", "gpu", cwd=tmp_path))


def test_a_host_without_python_is_told_so(host, tmp_path):
    with pytest.raises(MachineFault, match=r"no Python 3\.6 or later"):
        install_labq(host(None), HostPaths(tmp_path / "h"), print)


@pytest.mark.heavy
def test_on_another_architecture_only_a_named_environment_with_labq_serves(host, tmp_path, monkeypatch):
    facts = survey.own_facts()
    monkeypatch.setattr(survey, "own_facts", lambda: facts | {"machine": facts["machine"] | {"platform": "Other"}})
    run, paths = host(sys.executable), HostPaths(tmp_path / "h")
    with pytest.raises(MachineFault, match=r"and the hub Other.*--python"):
        install_labq(run, paths, print)
    assert install_labq(run, paths, print, sys.executable) == sys.executable


@pytest.mark.heavy
def test_a_host_with_only_an_old_python_gets_the_hubs(host, tmp_path):
    old = tmp_path / "old"
    subprocess.run(["micromamba", "create", "-qy", "-p", old, "-c", "conda-forge", "python=3.8"], check=True)
    python = install_labq(host(old / "bin/python"), HostPaths(tmp_path / "h"), print)
    code = "import os, ssl, sys; print(sys.version, sys.executable, os.getenv('LD_LIBRARY_PATH'), sep='|')\n"
    code += "print(open('/proc/self/maps').read())"
    first, *maps = subprocess.check_output([python, "-c", code], env={}, text=True, cwd=tmp_path).splitlines()
    assert first.split("|") == [sys.version, python, "None"]
    used = [line.split()[-1] for line in maps if "python" in line]
    assert used
    assert all(Path(path).is_relative_to(tmp_path / "h") for path in used)
