"""One chaos run, from starting its cluster to its report."""

import io
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, redirect_stdout
from dataclasses import dataclass, field

from tests.accounts import are_possible
from tests.chaos import checks, faults, hub_checks, hub_faults
from tests.chaos.cluster import LEASE_S, Hit, SharedCluster
from tests.chaos.colleagues import two_accounts
from tests.chaos.hub import HubCluster
from tests.chaos.leaks import leaks, usage
from tests.chaos.users import Users


@dataclass(frozen=True)
class Setting:
    """A kind of cluster, with what is done to it and what must hold there besides the promises of checks.py."""

    clusters: Callable  # given a folder, a context with their list
    fault: type
    kinds: dict
    leaks: Callable
    checks: tuple = ()
    watchers: tuple = ()  # that check while it runs


def _alone(kind):
    return lambda root: nullcontext([kind(root)])


SETTINGS = {
    "shared": Setting(_alone(SharedCluster), faults.Fault, faults.KINDS, leaks),
    "ssh": Setting(
        _alone(HubCluster),
        hub_faults.HubFault,
        hub_faults.KINDS,
        hub_checks.leaks,
        hub_checks.OF_A_RUN,
        hub_checks.WATCHERS,
    ),
}
if are_possible():
    SETTINGS["accounts"] = Setting(two_accounts, faults.Fault, faults.KINDS, leaks)


@dataclass
class Report:
    violations: list = field(default_factory=list)
    faults: Counter = field(default_factory=Counter)
    runs: Counter = field(default_factory=Counter)
    jobs: int = 0
    attempts: int = 0
    stalls: int = 0


def storm(root, seed, faults, only=(), setting=SETTINGS["shared"]):
    """Several clusters share the faults between them, and suffer them at the same time."""
    report = Report()
    with setting.clusters(root) as clusters, ExitStack() as stack:
        for cluster in clusters:
            cluster.violations = report.violations
            stack.callback(_close, cluster)
            cluster.start()
            for watcher in (_watch_machine, *setting.watchers):
                cluster.thread(watcher, cluster)
        clusters[0].thread(_run, clusters, setting, report, seed, faults, only).join()
    return report


def _run(clusters, setting, report, seed, count, only):
    fresh = [usage(cluster.nodes[0].process) for cluster in clusters]
    users, landed = [Users(cluster) for cluster in clusters], []

    def strike(place):
        cluster, share = clusters[place], len(range(place, count, len(clusters)))
        try:
            users[place].wait_until_busy()
            landed.append(
                faults.inflict(cluster, users[place], setting.fault, setting.kinds, seed + place, share, only)
            )
        finally:
            (cluster.witness / "calm").touch()
            users[place].finish()

    for thread in [cluster.thread(strike, place) for place, cluster in enumerate(clusters)]:
        thread.join()
    report.faults = sum(landed, Counter())
    if len(landed) == len(clusters):
        histories = [_check(*each, setting, report) for each in zip(clusters, users, fresh, strict=True)]
        report.violations += checks.no_card_has_two_jobs(histories)


def _check(cluster, users, fresh, setting, report):
    users.submit("probe").see_through()  # which ends only if every worker takes work, and every card is free
    report.violations += setting.leaks(cluster, fresh)
    history, runs = checks.History(cluster), [run for run in users.submissions if run.is_accepted]
    report.violations += checks.violations(history, runs, cluster.hits, setting.checks)
    report.runs.update(run.kind for run in runs)
    report.jobs += sum(len(run.rows()) for run in runs)
    report.attempts += sum(map(len, history.jobs.values()))
    report.stalls = max(report.stalls, sum(not hit.target for hit in cluster.hits))
    return history


def _close(cluster):
    cluster.over.set()
    (cluster.root / "hits.txt").write_text("".join(f"{hit}\n" for hit in cluster.hits))
    with redirect_stdout(io.StringIO()):  # the logs stay in its folder
        cluster.close()


def _watch_machine(cluster):
    """A machine that stands still for much of a lease freezes workers too, and that is no fault of labq's."""
    last = time.time()
    while not cluster.over.wait(0.1):
        if (now := time.time()) - last > LEASE_S / 4:
            cluster.hits.append(Hit("", last, now))
        last = now
