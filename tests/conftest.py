"""Fixtures for tests that go through a real Redis, real workers and the real consumer."""

import hashlib
import json
import shutil
import signal
from contextlib import closing

import pytest

from tests.lab import Lab
from tests.sshhosts import SshHosts


@pytest.fixture(autouse=True)
def own_meeting_place(monkeypatch, tmp_path_factory, request):
    """Stand-in cards have the same UUIDs in every test, and must not meet."""
    name = hashlib.sha256(request.node.nodeid.encode()).hexdigest()[:12]
    monkeypatch.setenv("LABQ_LOCKS", str(tmp_path_factory.getbasetemp() / f"locks-{name}"))


@pytest.fixture(scope="session")
def standing(tmp_path_factory):
    """One Redis, two workers of two CPU slots each, and a consumer, for all tests that leave them unharmed."""
    with closing(Lab(tmp_path_factory.mktemp("standing"))) as cluster:
        cluster.start_redis()
        cluster.workers = [cluster.start_worker(wait=False) for _ in range(2)]
        cluster.start_consumer()
        for worker in cluster.workers:
            cluster.wait_for(worker)
        yield cluster


@pytest.fixture
def lab(standing, tmp_path):
    """A project whose commands go to the standing cluster."""
    with closing(Lab(tmp_path, LABQ_BROKER=standing.env["LABQ_BROKER"])) as lab:
        yield lab
        for info in tmp_path.glob("**/[0-9]*/run.json"):
            lab.ledger.cancel_run(json.loads(info.read_text())["id"], "its test has ended")


@pytest.fixture
def local(tmp_path):
    """A project with no broker set, and nothing running."""
    with closing(Lab(tmp_path)) as lab:
        yield lab


@pytest.fixture
def ssh_hosts(local):
    """Starts hosts that `local` reaches by SSH."""
    with closing(SshHosts(local)) as hosts:
        yield hosts


@pytest.fixture
def bare(tmp_path):
    """A project and a Redis of its own, with a short lease and no daemon yet: for tests that harm them."""
    with closing(Lab(tmp_path, LABQ_LEASE_S="3")) as lab:
        lab.start_redis()
        yield lab


@pytest.fixture
def long_lease(bare):
    """For a test of `bare` in which no lease is to run out, however long a daemon waits for its turn."""
    bare.env["LABQ_LEASE_S"] = "30"


def pytest_configure():
    """A shell ignores Ctrl-C for a background command, and the processes that tests interrupt would inherit that."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not shutil.which("nvidia-smi"):
        pytest.skip("needs a GPU")
