"""A short chaos run. `make chaos` does a long one."""

from tests.chaos.storm import storm


def test_the_promises_hold_while_things_are_killed_frozen_and_partitioned(tmp_path):
    report = storm(tmp_path, seed=474, faults=8)
    assert report.violations == []
    assert report.faults.total() == 8 and len(report.runs) == 6
