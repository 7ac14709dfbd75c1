"""One chaos run, from starting its cluster to its report."""

import io
import threading
import time
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import dataclass, field

from tests.chaos import checks
from tests.chaos.cluster import LEASE_S, Cluster, Hit
from tests.chaos.faults import inflict
from tests.chaos.leaks import leaks, usage
from tests.chaos.users import Users


@dataclass
class Report:
    violations: list
    faults: Counter = field(default_factory=Counter)
    runs: Counter = field(default_factory=Counter)
    jobs: int = 0
    attempts: int = 0
    stalls: int = 0


def storm(root, seed, faults, only=()):
    cluster, over = Cluster(root), threading.Event()
    report = Report(cluster.violations)
    try:
        cluster.start()
        cluster.thread(_watch_machine, cluster, over)
        cluster.thread(_run, cluster, report, seed, faults, only).join()
    finally:
        over.set()
        with redirect_stdout(io.StringIO()):  # the logs stay in `root`
            cluster.close()
    return report


def _run(cluster, report, seed, faults, only):
    fresh, users = usage(cluster.nodes[0].process), Users(cluster)
    try:
        users.wait_until_busy()
        report.faults = inflict(cluster, users, seed, faults, only)
    finally:
        (cluster.root / "calm").touch()
        users.finish()
    users.submit("probe").see_through()  # which ends only if every worker takes work, and every card is free
    report.violations += leaks(cluster, fresh)
    history, runs = checks.History(cluster), [run for run in users.submissions if run.is_accepted]
    report.violations += checks.violations(history, runs, cluster.hits)
    report.runs = Counter(run.kind for run in runs)
    report.jobs = sum(len(run.rows()) for run in runs)
    report.attempts = sum(map(len, history.jobs.values()))
    report.stalls = sum(not hit.target for hit in cluster.hits)


def _watch_machine(cluster, over):
    """A machine that stands still for much of a lease freezes workers too, and that is no fault of labq's."""
    last = time.time()
    while not over.wait(0.1):
        if (now := time.time()) - last > LEASE_S / 4:
            cluster.hits.append(Hit("", last, now))
        last = now
