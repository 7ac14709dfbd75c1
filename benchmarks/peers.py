"""labq beside xargs, GNU parallel, HyperQueue, Ray, Dask and torchrun, on the same work. `make peers` installs them."""

import argparse
import json
import random
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import clean, namespace
from benchmarks.clean import CleanProject
from benchmarks.harness import SLOTS, met, print_machine, print_table, say, spread

HERE = Path(__file__).resolve().parent
TRAINING_S = 0.2  # in jobs/train.py
NEW, SEEN, STANDING = "labq, first time", "labq, from nothing", "labq, standing"


@dataclass(frozen=True)
class Peer:
    label: str
    isolates: bool  # each job has a process that no other job has used
    needs: str  # a program, or a distribution in the peers' environment
    command: tuple[str, ...] = ()  # that reads a job's arguments from each line; without it, a function of drivers.py


PEERS = {
    "xargs": Peer(f"`xargs -P{SLOTS}`", True, "xargs", ("xargs", f"-P{SLOTS}", "-L1", "python")),
    "parallel": Peer("GNU parallel", True, "parallel", ("parallel", f"-j{SLOTS}", "--colsep", " ", "python")),
    "hyperqueue": Peer("HyperQueue", True, "hyperqueue"),
    "ray_fresh": Peer("Ray, `max_calls=1`", True, "ray"),
    "ray_reusing": Peer("Ray, reusing processes", False, "ray"),
    "dask": Peer("Dask", False, "distributed"),
    "fork": Peer("a bare fork for each job (the floor)", True, "torch"),
}


@dataclass
class Contest:
    options: argparse.Namespace
    peers: list[str]  # those that can run here
    targets: list[list[str]] = field(default_factory=list)

    def sized(self, jobs):
        return max(2 * SLOTS, round(jobs * self.options.size))

    def race(self, title, entrants, unit="s", digits=2):
        """Entrants take turns, so that a change in the machine's speed falls on all. Returns their medians."""
        values = {name: [] for name in entrants}
        for _ in range(self.options.repeats):
            for name, measure in list(entrants.items()):
                try:
                    values[name].append(measure())
                except RuntimeError as error:
                    if name not in PEERS:
                        raise
                    say(error)
                    print(f"{PEERS[name].label} failed, and is left out of the next table.\n")
                    del entrants[name], values[name]
                    continue
                say(f"  {name}: {values[name][-1]:.{digits}f} {unit}")
        medians = {name: median(each) for name, each in values.items()}
        ours = [name for name in entrants if name in (SEEN, STANDING)] or list(entrants)[:1]
        print(f"**{title}**\n")
        print_table(
            [
                "runner",
                "isolates jobs",
                "median (range)",
                "runs",
                *(f"times {name}" for name in ours),
            ],
            [
                [
                    PEERS[name].label if name in PEERS else name,
                    "no" if name in PEERS and not PEERS[name].isolates else "yes",
                    spread(each, unit, digits),
                    len(each),
                    *(f"{medians[name] / medians[one]:.2f}" for one in ours),
                ]
                for name, each in values.items()
            ],
        )
        return medians

    def entrants(self, measure, *, without=()):
        return {name: partial(measure, name) for name in self.peers if name not in without}

    def target(self, work, target, measured, is_met):
        self.targets.append([work, target, measured, met(is_met)])

    def as_fast(self, work, medians, ours, peer, times):
        label = PEERS[peer].label if peer in PEERS else peer
        if peer in medians:
            ratio = medians[peer] / medians[ours]
            self.target(work, f"{times:g} x as fast as {label}", f"{ratio:.2f} x", ratio >= times)


def run_peer(project, name, tasks):
    """Returns the seconds of the whole command. A peer without dependencies runs the stages one after the other."""
    if command := PEERS[name].command:
        stages = [[task for task in tasks if (task["after"] is None) is first] for first in (True, False)]
        lines = ["".join(" ".join(task["argv"]) + "\n" for task in stage) for stage in stages if stage]
        project.env["PARALLEL_HOME"] = str(project.root)
        return sum(project.run(*command, input=text).seconds for text in lines)
    return project.run("python", HERE / "drivers.py", name, SLOTS, input=json.dumps(tasks)).seconds


def peer_sweep(script, jobs, name):
    with CleanProject() as project:
        return run_peer(project, name, [{"argv": [script, str(n)], "after": None} for n in range(jobs)])


def sweep(script, jobs, project=None, **keys):
    with ExitStack() as stack:
        project = project or stack.enter_context(CleanProject())
        return project.grid(command=f"python {script} {{n}}", grid={"n": list(range(jobs))}, **keys).seconds


def race_sweeps(contest, work, script, jobs, *, from_first_time):
    """labq with no daemon up, and with them up, on a script that it has seen; and perhaps on one that it has not."""

    def first_time():
        seen.run("labq", "down")
        shutil.rmtree(seen.env["LABQ_HOME"], ignore_errors=True)
        return sweep(script, jobs, seen)

    def from_nothing():
        seen.run("labq", "down")
        return sweep(script, jobs, seen)

    def standing():
        seconds = sweep(script, jobs, seen)
        seen.run("labq", "down")  # or its daemons would tick during the peers' turns
        return seconds

    with CleanProject() as seen:
        ours = {NEW: first_time, SEEN: from_nothing, STANDING: standing}  # each leaves what the next one needs
        if not from_first_time:
            sweep(script, 1, seen)
            del ours[NEW]
        return contest.race(work, ours | contest.entrants(partial(peer_sweep, script, jobs)))


def train(contest):
    jobs = contest.sized(24)
    work = f"{jobs} jobs that import torch and train for {TRAINING_S} s"
    medians = race_sweeps(contest, work, "train.py", jobs, from_first_time=True)
    contest.as_fast(f"{work}, standing", medians, STANDING, "fork", 0.8)
    contest.as_fast("the same", medians, STANDING, "dask", 1.3)
    contest.as_fast("the same, from nothing, for a script seen before", medians, SEEN, "dask", 1)


def finetune(contest):
    jobs = contest.sized(6)
    work = f"{jobs} small trainings with Hugging Face's Trainer"
    race_sweeps(contest, work, "finetune.py", jobs, from_first_time=False)


def many(contest):
    def overhead(measure, *arguments):
        return measure(*arguments) * SLOTS / jobs - TRAINING_S

    jobs = contest.sized(200)
    with CleanProject() as standing:
        sweep("train.py", SLOTS, standing)
        entrants = {STANDING: partial(overhead, sweep, "train.py", jobs, standing)}
        if "fork" in contest.peers:
            entrants["fork"] = partial(overhead, peer_sweep, "train.py", jobs, "fork")
        medians = contest.race(f"{jobs} such jobs: a slot's time for each, less the training", entrants, digits=3)
    each = medians[STANDING]
    contest.target(f"{jobs} such jobs", "at most 0.12 s of overhead a job", f"{each:.3f} s", each <= 0.12)


def empty(contest):
    jobs = contest.sized(1000)
    work = f"{jobs:,} empty Python jobs"
    # Ray takes most of a second to replace a process, which the first table shows at less cost.
    peers = contest.entrants(partial(peer_sweep, "empty.py", jobs), without=["ray_fresh"])
    contest.as_fast(work, contest.race(work, {NEW: partial(sweep, "empty.py", jobs)} | peers), NEW, "xargs", 1)


def stages(contest):
    dice = random.Random(0)
    pairs = [[round(dice.uniform(0.1, 0.9), 3) for _ in range(2)] for _ in range(contest.sized(14))]
    ideal_s = max(sum(map(sum, pairs)) / SLOTS, *map(sum, pairs))

    def span(name=None):
        with CleanProject() as project:
            log = project.root / "naps"
            if name:
                tasks = [{"argv": ["nap.py", str(log), str(first)], "after": None} for first, _ in pairs]
                tasks += [{"argv": ["nap.py", str(log), str(pair[1])], "after": n} for n, pair in enumerate(pairs)]
                run_peer(project, name, tasks)
            else:
                one, two = ({"command": f"python nap.py {log} {{{key}}}"} for key in "ab")
                lengths = {"a": [pair[0] for pair in pairs], "b": [pair[1] for pair in pairs]}
                project.grid(zip=lengths, stages={"one": one, "two": {**two, "after": "one"}})
            times = list(map(float, log.read_text().split()))
        assert len(times) == 4 * len(pairs)
        return (max(times) - min(times)) / ideal_s

    work = f"{2 * len(pairs)} sleeps of uneven length, in two stages"
    peers = contest.entrants(span, without=["fork", "parallel", "ray_fresh"])
    title = f"{work}: from the first start to the last end, over the ideal {ideal_s:.1f} s"
    ratio = contest.race(title, {NEW: span} | peers, "x")[NEW]
    contest.target(work, "within 1.1 x of the ideal", f"{ratio:.2f} x", ratio <= 1.1)


def ranks(contest):
    def ours():
        with CleanProject() as project:
            sweep("ranks.py", contest.sized(6), project, ddp={"ranks": 2}, metrics={"at": "reduced at: {}"})
            results = [json.loads(path.read_text()) for path in project.last_run().glob("jobs/*/result.json")]
        return median(result["metrics"]["at"] - result["started"] for result in results)

    def torchrun():
        with CleanProject(GLOO_SOCKET_IFNAME="lo") as project:
            done = project.run("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "ranks.py")
        return float(done.output.rpartition("reduced at:")[2]) - done.began

    work = "a two-rank job in a sweep, from its start to its first `all_reduce`"
    entrants = {"labq": ours} | ({"torchrun": torchrun} if namespace.is_sealed() else {})
    contest.as_fast(work, contest.race(work, entrants), "labq", "torchrun", 1.3)


def memory(contest):
    def ours():
        with CleanProject() as project:
            sweep("memory.py", 3 * SLOTS, project, metrics={"private": "private: {}"})
            return float(project.results()[-1]["private"])

    def cold():
        with CleanProject() as project:
            return float(project.run("python", "memory.py").output.rpartition(":")[2])

    work = "a job's private memory after its imports"
    held = contest.race(work, {"labq, warm": ours, "a new interpreter": cold}, "MB", 0)["labq, warm"]
    contest.target(work, "under 50 MB", f"{held:.0f} MB", held < 50)


ROWS = {row.__name__: row for row in (train, many, empty, finetune, stages, ranks, memory)}


def available(names, is_sealed):
    """The peers that can run here. Prints the version of each, or why it is skipped."""
    found, versions = [], {}
    for name in names:
        peer = PEERS[name]
        ask = [clean.PYTHON, "-c", f"from importlib.metadata import version; print(version('{peer.needs}'))"]
        ask = [peer.needs, "--version"] if peer.command else ask
        answer = shutil.which(ask[0]) and subprocess.run(ask, capture_output=True, text=True).stdout
        if not answer:
            print(f"Skipping {peer.label}: it is not installed. `make peers` installs it.\n")
        elif not (is_sealed or peer.command or name == "fork"):
            print(f"Skipping {peer.label}: it opens ports, and no network namespace could be made to hold it.\n")
        else:
            found.append(name)
            versions[peer.needs] = answer.splitlines()[0].split()[-1]
    if not is_sealed:
        print("Skipping torchrun: it opens ports, and no network namespace could be made to hold it.\n")
    print(", ".join(f"{name} {version}" for name, version in versions.items()) + f". {SLOTS} slots of one thread.\n")
    return found


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks peers", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--size", type=float, default=1, help="a factor on every number of jobs")
    options = parser.parse_args()
    is_sealed = namespace.enter()
    print_machine()
    with clean.labq_installed():
        contest = Contest(options, available(options.peers, is_sealed))
        for name in options.rows:
            say(f"{name}:")
            ROWS[name](contest)
    print_table(["work", "target", "measured", ""], contest.targets)


if __name__ == "__main__":
    main()
