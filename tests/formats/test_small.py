"""The small formats of every release since 0.2.0 still do their work (see small.py)."""

import json
import os
import socket
import time
from contextlib import closing

import pytest

from broker.meeting.locks import Folder
from broker.meeting.notes import Board
from producers.submitting.reuse.inputs import stored_inputs
from results.rundir import RunDir
from tests.formats import small
from tests.formats.samples import released, unpack
from tests.jobs import states
from tests.lab import read_csv


@pytest.fixture(params=released("small"), ids=lambda path: path.name.removesuffix(".tar.gz"))
def old(request, local):
    unpack(request.param, local.dir)
    local.env["LABQ_SSH"] = "false"  # its host is gone
    return local


def test_each_formats_present_version_is_in_a_sample(tmp_path):
    found = set()
    for sample in released("small"):
        unpack(sample, folder := tmp_path / sample.name)
        versions = json.loads((folder / "versions.json").read_text())
        found |= {(name, version) for name, version in versions.items() if any(folder.glob(small.FORMATS[name][1]))}
    assert set(small.VERSIONS.items()) <= found


def test_curves_and_commands_outlive_the_logs(old):
    for log in old.dir.glob("runs/*/jobs/*/attempts/*/log.txt"):
        log.unlink()
    curve = "import producers; print([it['value'] for it in producers.load('mended').series('loss') if it['x'] == 2])"
    assert json.loads(old.run("python", "-c", curve).stdout) == [2, 1, 2 / 3] * 2
    assert "train.py 2 1" in old.labq("logs", "mended", "x-2_seed-1", "--command").stdout


def test_it_is_still_known_which_code_each_job_ran_and_what_it_was_given(old):
    assert "train.py" in old.labq("report", "mended").stdout.partition("‡")[2]
    assert "3 of 4 jobs to run" in old.labq("resume", "mended", "--rerun", "stale").stderr
    assert [row["mixed_code"] for row in read_csv(old.run_dir(0) / "summary.csv")] == ["", ""]
    assert [each.doubt for each in stored_inputs(RunDir(old.run_dir(1))).values()] == [None]


def test_the_best_config_runs(old):
    old.labq("grid", "best.yaml")
    assert {(row["x"], float(row["loss"])) for row in old.results()} == {("1", 1 / 3)}


def test_a_rerun_that_lost_power_is_finished_under_its_limit(old):
    for hold in old.dir.glob("hold-*"):
        hold.unlink()
    os.utime(old.run_dir() / ".labq/heartbeat", (0, 0))  # however new the sample is
    said = old.labq("resume", "sweep").stderr
    assert "labq limit" in said and states(old.results()) == ["succeeded"] * 2
    assert not (old.run_dir() / ".labq/restart.json").exists()


def test_a_host_and_the_outputs_left_there_are_remembered(old):
    (home := old.root / "home" / socket.gethostname()).mkdir(parents=True)
    (old.dir / "hosts.json").rename(home / "hosts.json")
    assert "gpu1" in old.labq("host", "list").stdout
    assert "labq fetch" in old.labq("best", "away").stdout


def test_a_colleagues_use_of_the_cards_counts(old):
    with closing(Folder(old.dir / "locks")) as folder:
        (party,) = Board(folder).read()
    assert len(party.note.holds) == 2 and party.use_s(party.note.written) > 0 and not party.want(time.time())
