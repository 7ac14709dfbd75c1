"""Removing the outputs that are no longer wanted on a host. This machine's own shell stands in for the host's."""

import subprocess
from types import SimpleNamespace

import pytest

from broker.remote.files import fetching
from broker.remote.files.fetching import Sweeper, abandon
from broker.remote.ssh import Connection, LoginRefused
from labq.model.left import Left


class Host:
    def __init__(self, root):
        self._root = root
        self.now_s = 0
        self.asked_at_s = []
        self.read_only = None  # a folder that cannot be removed
        self.refuses_login = False

    def abandon(self, name):
        (folder := self._root / "left" / name).mkdir(parents=True)
        abandon(Left("gpu1", str(folder), {}))
        return folder

    def run(self, command):
        self.asked_at_s.append(self.now_s)
        if self.refuses_login:
            raise LoginRefused("Permission denied")
        is_refused = self.read_only and str(self.read_only) in command
        return subprocess.run("false" if is_refused else command, shell=True, capture_output=True)


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path)
    monkeypatch.setenv("LABQ_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(Connection, "run", lambda _, command: host.run(command))
    monkeypatch.setattr(fetching, "time", SimpleNamespace(monotonic=lambda: host.now_s))
    return host


def test_a_removal_that_fails_is_tried_ever_less_often_until_it_works(host):
    sweeper = Sweeper("gpu1")
    host.read_only = folder = host.abandon("stuck")
    for host.now_s in range(0, 12_400, 10):
        sweeper.sweep()
    assert host.asked_at_s == [0, 20, 60, 140, 300, 620, 1260, 2540, 5100, 8700, 12_300]
    host.read_only = None
    host.now_s += 3600
    sweeper.sweep()
    assert not folder.exists()


def test_a_folder_that_cannot_be_removed_delays_no_other(host):
    sweeper = Sweeper("gpu1")
    host.read_only = host.abandon("stuck")
    sweeper.sweep()
    other = host.abandon("other")
    sweeper.sweep()
    sweeper.sweep()
    assert (other.exists(), len(host.asked_at_s)) == (False, 2)


def test_a_host_that_refuses_the_login_is_asked_once_and_swept_later(host):
    sweeper, folders = Sweeper("gpu1"), [host.abandon(name) for name in "abc"]
    host.refuses_login = True
    sweeper.sweep()
    assert len(host.asked_at_s) == 1
    host.refuses_login, host.now_s = False, 20
    sweeper.sweep()
    assert not any(folder.exists() for folder in folders)
