"""How three Unix accounts with a local cluster each share four stand-in cards. Needs root.

Ada submits ten times as many runs as Bob and Cy. When they have been measured, a fourth person submits.
"""

import argparse
import itertools
import json
import os
import random
import sys
import threading
import time
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from benchmarks.harness import JOBS, met, print_machine, print_table
from broker.meeting.locks import Folder, let_go
from broker.meeting.notes import Board
from tests.accounts import Accounts, are_possible
from tests.nvml.machine import Machine
from tests.waiting import wait_until

RUNS = {"ada": 10, "bob": 1, "cy": 1}
NEWCOMER = "dee"
CARDS = 4
_SAMPLE_S = 0.01


class Stay(NamedTuple):
    """A job on a card, by its own record."""

    person: str
    card: str
    began: float
    ended: float


@dataclass
class Figures:
    shares: dict[str, float]  # of the jobs' time on the cards
    booked: float  # the share of the cards' time
    occupied: float  # the same, by the jobs' records
    jobs: int
    kills: int
    double_bookings: list[tuple[Stay, Stay]]
    newcomer_ends: int  # of jobs, from when her worker asked: 1, and one more each time that she was passed over
    newcomer_s: float  # from the return of her submit to her first booking

    @property
    def worst_deviation(self):
        return max(abs(share * len(self.shares) - 1) for share in self.shares.values())


class Sampler(threading.Thread):
    """Watches the locks and the notes from outside."""

    def __init__(self, folder, cards):
        super().__init__(daemon=True)
        self._folder, self._cards, self._done = folder, cards, threading.Event()
        self.booked = []  # the time, and how many cards were
        self.asked = {}  # by uid, when it was first seen to wait
        self.served = {}  # by uid, when it was first seen to have a card
        self.shut_out = defaultdict(list)  # by uid, the others' jobs at each look until then, if they had every card

    def run(self):
        board = Board(self._folder)
        while not self._done.wait(_SAMPLE_S):
            parties, now = board.read(), time.time()
            self.booked.append((now, sum(bool(self._folder.holders(card)) for card in self._cards)))
            jobs = {card: job for party in parties if party.is_present for card, job in party.note.holds.items()}
            for party in parties:
                if party.want(now):
                    self.asked.setdefault(party.uid, now)
                if party.note.holds:
                    self.served.setdefault(party.uid, now)
            for uid in self.asked.keys() - self.served.keys():
                self.shut_out[uid].append(frozenset(jobs.items()) if len(jobs) == len(self._cards) else None)

    def close(self):
        self._done.set()
        self.join()

    def ends_waited_for(self, uid):
        """A card that goes to another costs her nothing while a second one is free for her, or if it was free before.

        The notes are read one after the other, so only what two looks in a row agree on counts.
        """
        return max(1, len({jobs for jobs, again in itertools.pairwise(self.shut_out[uid]) if jobs and jobs == again}))


def measure(seconds, job_s, umask=0o022, kill_every_s=None, least_jobs=0):
    """On a busy machine it goes on until `least_jobs` have run, since shares of a few jobs cannot be equal."""
    with Accounts(*RUNS, NEWCOMER, umask=umask) as accounts, closing(Folder(accounts.root / "locks")) as folder:
        machine = Machine(accounts.root / "nvml.json", cards=CARDS)
        machine.path.chmod(0o644)
        for account in accounts.values():
            account.env |= {**machine.env, "LABQ_LOCKS": folder.path, "CUDA_VISIBLE_DEVICES": None}
            _make_project(account, job_s, jobs=int(seconds / job_s * CARDS) + 100)
        with closing(sampler := Sampler(folder, machine.uuids)):
            sampler.start()
            gate = folder.claim(machine.uuids, 1)  # so that nobody has a head start
            for name, runs in RUNS.items():
                for _ in range(runs):
                    _submit(accounts[name])
            wait_until(lambda: len(sampler.asked) == len(RUNS), "all to wait for a card")
            let_go(gate)
            began, kills = time.time(), 0
            while kill_every_s and time.time() + kill_every_s < began + seconds:
                time.sleep(kill_every_s)
                kills += _kill_a_holder(accounts[random.choice(list(RUNS))])
            time.sleep(max(0, began + seconds - time.time()))
            wait_until(lambda: len(_stays(accounts)) >= least_jobs, "enough jobs", 200)
            ended = time.time()
            wait_until(lambda: {it.person for it in _stays(accounts) if it.began > ended} >= set(RUNS), "all to go on")
            _submit(newcomer := accounts[NEWCOMER])
            submitted = time.time()
            served = wait_until(lambda: sampler.served.get(newcomer.uid), "the newcomer's turn")
            wait_until(lambda: any(it.person == NEWCOMER for it in _stays(accounts)), "the newcomer's job")
        stays = _stays(accounts)
    spent = dict.fromkeys(RUNS, 0.0)
    for stay in (stay for stay in stays if stay.began < ended):
        spent[stay.person] += min(stay.ended, ended) - stay.began
    samples = [(at, count) for at, count in sampler.booked if began <= at <= ended]
    booked_s = sum(count * (later - at) for (at, count), (later, _) in itertools.pairwise(samples))
    return Figures(
        shares={name: each / sum(spent.values()) for name, each in spent.items()},
        booked=booked_s / CARDS / (samples[-1][0] - samples[0][0]),
        occupied=sum(spent.values()) / CARDS / (ended - began),
        jobs=sum(stay.began < ended for stay in stays),
        kills=kills,
        double_bookings=overlaps(stays),
        newcomer_ends=sampler.ends_waited_for(newcomer.uid),
        newcomer_s=max(0.0, served - submitted),
    )


def overlaps(stays):
    pairs = itertools.combinations(stays, 2)
    return [(a, b) for a, b in pairs if a.card == b.card and a.began < b.ended and b.began < a.ended]


def _make_project(account, job_s, jobs):
    account.write("project/occupy.py", (JOBS / "occupy.py").read_text())
    account.run("mkdir", "records")
    command = f"python occupy.py {account.home}/records {job_s} {{x}}"
    account.write("project/sweep.yaml", json.dumps({"command": command, "grid": {"x": list(range(jobs))}}))


def _submit(account):
    account.run("labq", "grid", "sweep.yaml", "--detach", cwd=account.home / "project")


def _stays(accounts):
    found = []
    for name, account in accounts.items():
        for record in (account.home / "records").iterdir():
            if (lines := record.read_text().split("\n")[:-1])[1:]:
                found.append(Stay(name, lines[0], float(lines[1]), float(lines[-1])))
    return found


def _kill_a_holder(account):
    """With SIGKILL: her worker, one job's runner, or both. Says whether she had a job."""
    workers, runners = [], []
    for process in account.processes():
        with suppress(psutil.Error, ProcessLookupError):
            if "celery" in process.cmdline():
                workers.append(process)
            elif process.pid == os.getsid(process.pid) and process.environ().get("LABQ_RUNNER", "").strip("-"):
                runners.append(process)
    if not (workers and runners):
        return False
    for process in random.choice([workers, runners[:1], [*workers, *runners]]):
        with suppress(psutil.Error):
            process.kill()
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="for which shares are measured")
    parser.add_argument("--job-s", type=float, default=3, help="a job's mean length")
    parser.add_argument("--umask", type=lambda text: int(text, 8), default=0o022)
    parser.add_argument("--kill-every-s", type=float, help="kill a holder this often")
    options = parser.parse_args()
    if not are_possible():
        sys.exit("This benchmark makes Unix accounts, so it needs root and mount namespaces.")
    print_machine()
    found = measure(**vars(options))
    shares = ", ".join(f"{name} {share:.1%}" for name, share in found.shares.items())
    doubles, ends = len(found.double_bookings), found.newcomer_ends
    rows = [
        ["shares", shares, "within 10% of a third", met(found.worst_deviation <= 0.1)],
        ["cards booked", f"{found.booked:.1%} of the time", "over 95%", met(found.booked > 0.95)],
        ["cards with a job's code running", f"{found.occupied:.1%} of the time", "", ""],
        ["double bookings", f"{doubles} in {found.jobs} jobs, with {found.kills} kills", "none", met(not doubles)],
        ["a newcomer waited for", f"{ends} job's end, {found.newcomer_s:.1f} s", "at most one", met(ends <= 1)],
    ]
    print_table(["", "measured", "target", ""], rows)


if __name__ == "__main__":
    main()
