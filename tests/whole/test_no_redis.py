"""A user with neither Redis nor root is told one command, and it works."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests import accounts

_COMMAND = "labq doctor --install-redis"
_SWEEP = "{command: 'echo score: {x}', grid: {x: [7]}, metrics: {score: 'score: {}'}}"


def programs_but(folder, *hidden):
    """A PATH with every program of this one but those, and Redis."""
    folder.mkdir(mode=0o755)
    for program in (each for top in os.get_exec_path() for each in Path(top).glob("*")):
        if (
            not re.match("|".join(["redis-", "valkey-", *hidden]), program.name)
            and not (folder / program.name).exists()
        ):
            (folder / program.name).symlink_to(program.resolve())
    return {"PATH": str(folder), "MAMBA_EXE": None, "CONDA_EXE": None}


def labq_without_neighbours(folder):
    """`make setup` may have put a server beside this Python, where labq would find it."""
    (folder / "bin").mkdir(parents=True)
    for part in ("lib", "pyvenv.cfg", "bin/python"):
        (folder / part).symlink_to(Path(sys.prefix, part))
    return [folder / "bin/python", "-c", "from producers.entry import main; main()"]


def test_with_no_way_to_get_one_each_reason_is_given(local):
    env = programs_but(local.root / "bin", "apt-get", "micromamba", "mamba", "conda")
    labq = labq_without_neighbours(local.root / "env")
    local.write("sweep.yaml", _SWEEP)
    assert f"`{_COMMAND}`" in local.run(*labq, "grid", "sweep.yaml", code=3, **env).stderr
    said = local.run(*labq, *_COMMAND.split()[1:], code=3, **env, SLURM_JOB_ID=7).stderr
    assert "there is no apt-get" in said and "no micromamba, mamba or conda" in said
    assert not list(local.root.glob("home/redis-program-*/bin"))


@pytest.mark.heavy
@pytest.mark.timeout(400)
@pytest.mark.parametrize("hidden", ["apt-get", "micromamba|mamba|conda"], ids=["conda", "apt"])
def test_an_ordinary_account_gets_one_and_runs_her_sweep(hidden):
    if not accounts.are_possible():
        pytest.skip("needs root, outside a container that forbids namespaces")
    network = {name: value for name, value in os.environ.items() if re.search("proxy|ssl|cert|ca_", name.lower())}
    with accounts.Accounts("ada", **network) as people:
        ada, labq = people["ada"], labq_without_neighbours(people.root / "env")
        ada.env |= programs_but(people.root / "bin", hidden)
        project = ada.write("project/sweep.yaml", _SWEEP).parent
        assert f"`{_COMMAND}`" in ada.run(*labq, "grid", "sweep.yaml", cwd=project, code=3).stderr
        assert "ok    Redis: reached" in ada.run(*labq, *_COMMAND.split()[1:], cwd=project, timeout=300).stdout
        assert "7" in ada.run(*labq, "grid", "sweep.yaml", cwd=project).stdout
        (server,) = (process for process in ada.processes() if process.name().startswith("redis"))
        assert Path(server.exe()).is_relative_to(ada.home)
