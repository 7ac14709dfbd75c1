"""Short chaos runs. `make chaos` does long ones."""

import pytest

from tests.chaos.storm import SETTINGS, storm


def test_the_promises_hold_while_things_are_killed_frozen_and_partitioned(tmp_path):
    report = storm(tmp_path, seed=474, faults=8)
    assert report.violations == []
    assert report.faults.total() == 8 and len(report.runs) == 6


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_they_hold_with_hosts_by_ssh(tmp_path):
    report = storm(
        tmp_path, seed=1, faults=3, only=["kill_transfer", "drop_link", "kill_host"], setting=SETTINGS["ssh"]
    )
    assert report.violations == []
    assert report.faults.total() == 3 and len(report.runs) == 7


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_they_hold_for_two_accounts_on_the_same_cards(tmp_path):
    if "accounts" not in SETTINGS:
        pytest.skip("needs root, outside a container that forbids namespaces")
    report = storm(tmp_path, seed=1, faults=4, only=["kill_worker", "kill_runner"], setting=SETTINGS["accounts"])
    assert report.violations == []
    assert report.faults.total() == 4 and report.runs["probe"] == 2
