"""The rules by which a run is shared with another account. tests/deploy/test_owners.py tries them with real ones."""

import os
import stat

import pytest

from labq.files import make_folder, sharing, widened, write_text
from labq.model import handover
from labq.model.accounts import Account
from labq.model.paths import RunPaths
from producers.submitting.access import open_output


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def groups(tmp_path):
    """A group's folder. The test may change the umask."""
    tmp_path.chmod(0o2770)
    before = os.umask(0o077)
    yield tmp_path
    os.umask(before)


@pytest.mark.parametrize(
    ("umask", "original", "copy"),
    [(0o077, 0o600, 0o660), (0o077, 0o700, 0o770), (0o022, 0o644, 0o664), (0o022, 0o600, 0o600), (0o002, 0o640, 0o640)],
)
def test_a_copy_gives_the_group_what_the_umask_took_and_no_more(groups, umask, original, copy):
    os.umask(umask)
    with sharing(groups):
        assert widened(original) == copy
    assert widened(original) == original


def test_what_is_written_in_a_groups_folder_is_the_groups(groups):
    make_folder(groups / "job")
    write_text(groups / "job/result.json", "")
    (groups / "mine").mkdir()
    write_text(groups / "mine/result.json", "")
    assert [mode(groups / name) for name in ("job", "job/result.json", "mine/result.json")] == [0o2770, 0o660, 0o600]


@pytest.mark.parametrize(
    ("umask", "is_in_group", "after"), [(0o077, True, 0o2710), (0o022, True, 0o2700), (0o077, False, 0o2700)]
)
def test_a_project_is_opened_only_to_the_workers_and_only_if_the_umask_closed_it(groups, umask, is_in_group, after):
    (project := groups / "project").mkdir()
    os.umask(umask)
    worker = Account(os.getuid() + 1, "svc", [groups.stat().st_gid] if is_in_group else [])
    said = open_output(project / "runs", [worker])
    assert (mode(project), bool(said), (project / "runs").exists()) == (after, after == 0o2710, after == 0o2710)


def test_handing_over_changes_nothing_outside_and_nothing_in_a_run_of_ones_own(groups, monkeypatch):
    (job := groups / "run/job").mkdir(parents=True)
    (outside := groups / "outside").mkdir()
    for path in (outside / "key", outside / "cached", job / "made"):
        path.touch()
    (job / "folder").symlink_to(outside)
    (job / "file").symlink_to(outside / "key")
    os.link(outside / "cached", job / "hard")
    os.link(job / "made", job / "twin")
    os.mkfifo(job / "pipe")
    (run := RunPaths(job.parent)).path.chmod(0o2770)
    handover.hand_over(run, job)
    assert mode(job / "made") == 0o600
    monkeypatch.setattr(handover, "is_anothers", lambda _: True)
    handover.hand_over(run, job, job / "folder", job / "folder/key")
    assert (mode(job), mode(job / "made")) == (0o2770, 0o660)
    assert [mode(path) for path in (outside, outside / "key", outside / "cached")] == [0o2700, 0o600, 0o600]
