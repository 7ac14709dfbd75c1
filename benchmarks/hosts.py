"""Hosts by SSH, each a real sshd on this machine, against the same work on the hub alone or a plain copy."""

import argparse
import io
import os
import shlex
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stdout
from functools import cache
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import (
    JOBS,
    SLOTS,
    compile_labq,
    cpu_s,
    megabytes,
    met,
    peak_megabytes,
    print_machine,
    print_table,
    say,
    spread,
    wait_until,
)
from tests.lab import Lab
from tests.nvml.machine import Machine
from tests.sshhosts import SshHosts

HUB = "local"
DELAY_S = 0.04
COUNTING_DELAY_S = 0.3  # so long that all else is lost in it
WORKER, LINK = "-A workers worker", "-m broker.remote.link"
TIMES = {"began": "began: {}", "ended": "ended: {}"}
SPARE_MB = 20  # by which a process may grow and still count as constant


class Hub(ExitStack):
    """A project with a local cluster and hosts. `small` is a Python without packages, for jobs that need none."""

    def __init__(self, **env):
        super().__init__()
        compile_labq()
        self.root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        self.lab = Lab(self.root, **{"LABQ_IDLE_S": "900", "LABQ_SLOTS": SLOTS, "OMP_NUM_THREADS": "1", **env})
        shutil.copytree(JOBS, self.lab.dir, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
        self.hosts = SshHosts(self.lab)
        self.callback(self._close)
        self.lab.run(sys.executable, "-m", "venv", "--without-pip", self.root / "small")
        self.small = str(self.root / "small/bin/python")

    def start(self, name, *, is_relayed=False, **env):
        host = self.hosts.start(name, env={"LABQ_SLOTS": SLOTS, "OMP_NUM_THREADS": 1, **env})
        host.relay.is_bypassed = not is_relayed
        return host

    def add(self, *hosts):
        return self.time("labq", "host", "add", *(host.name for host in hosts))

    def time(self, *argv):
        began = time.monotonic()
        self.lab.run(*argv, timeout=1800)
        return time.monotonic() - began

    def sweep(self, where, command, values, **keys):
        """The seconds of the whole command."""
        config = self.lab.config(source=".", command=command, grid={"x": list(values)}, hosts=where, **keys)
        seconds = self.time("labq", "grid", config)
        travelled = [*self.lab.run_dir().glob("jobs/*/attempts/1/.token")]
        assert len(travelled) == (0 if where == [HUB] else len(values)), f"not all jobs ran on {where}"
        return seconds

    def column(self, name):
        return [float(row[name]) for row in self.lab.results()]

    def own(self, words):
        """The hub's processes, and not its hosts'."""
        return [each for each in self.lab.running(words) if "SSH_HOST_UNDER_TEST" not in each.environ()]

    def _close(self):
        with redirect_stdout(io.StringIO()):  # of the logs
            self.hosts.close()


def row(what, ours, peer, target, is_met):
    return [what, ours, peer, target, met(is_met)]


def add(options):
    """The peer is tar through ssh, of the files that labq put there."""
    ours, peers = [], []
    with Hub() as hub:
        for number in range(options.repeats):
            ours.append(hub.add(host := hub.start(f"gpu{number}")))
            copy = f"tar -C {host.home} -c .labq | {hub.hosts.command} {host.name} 'mkdir copy && tar -C copy -x'"
            peers.append(hub.time("sh", "-c", copy))
    peer = f"{spread(peers, 's', 1)} for tar through ssh"
    yield row("adding a host", spread(ours, "s", 1), peer, "30 s", statistics.median(ours) < 30)


def first(options):
    """Jobs have this environment, torch and all, of which the host has a copy already."""

    def wait_s(where, is_cold):
        if is_cold:
            hub.lab.labq("down")
        submitted = time.time()
        hub.sweep([where], "python output.py {x}", [0], metrics=TIMES)
        return hub.column("began")[0] - submitted

    hub = options.known()
    for what, is_cold in (("with its worker up", False), ("with no daemon or connection", True)):
        ours, peers = zip(*([wait_s(at, is_cold) for at in ("gpu", HUB)] for _ in range(options.repeats)), strict=True)
        what, peer = f"from submit to the first job on a known host, {what}", f"{spread(peers, 's')} on the hub"
        yield row(what, spread(ours, "s"), peer, "3 s", statistics.median(ours) < 3)


def train(options):
    """Each place has run the script before, and they take turns."""

    def seconds(where, delay_s, jobs=options.jobs):
        hub.known.relay.delay_s = delay_s
        return hub.sweep([where], "python train.py {x}", range(jobs), metrics={"loss": "loss: {}"})

    hub = options.known()
    for where in (HUB, "gpu"):
        seconds(where, 0, 2 * SLOTS)
    rounds = [(seconds(HUB, 0), seconds("gpu", DELAY_S), seconds("gpu", 0)) for _ in range(options.repeats)]
    local, far, near = zip(*rounds, strict=True)
    for what, times, least in (("", near, 0.85), (f", with {DELAY_S * 1000:.0f} ms of delay", far, 0.75)):
        share = statistics.median(peer / ours for peer, ours in zip(local, times, strict=True))
        ours, peer = f"{share:.0%} of the speed: {spread(times, 's', 1)}", f"{spread(local, 's', 1)} on the hub"
        yield row(f"{options.jobs} short trainings on one host{what}", ours, peer, f"{least:.0%}", share >= least)


def trips(options):
    """What a long delay adds to the gap between two jobs, in units of itself. This needs no quiet machine."""

    def gap_s(delay_s):
        host.relay.delay_s = delay_s
        hub.sweep(["gpu"], "sh -c 'date +%s.%N; sleep 0.3' {x}", range(9), metrics=at, python=hub.small)
        return statistics.median(later - earlier for earlier, later in pairwise(sorted(hub.column("at"))))

    at = {"at": {"regex": "(.+)"}}
    with Hub() as hub:
        hub.add(host := hub.start("gpu", is_relayed=True, LABQ_SLOTS=1))
        near_s = gap_s(0)
        count = (gap_s(COUNTING_DELAY_S) - near_s) / COUNTING_DELAY_S
    yield ["round trips for which a slot stands idle between two jobs", f"{count:.1f}", "", "", ""]


def output(options):
    """The host has one stand-in card. The jobs before and after that one write nothing."""

    def bring(size):
        keys = {"metrics": TIMES, "python": hub.small, "resources": {"gpus": 1}}
        hub.sweep(["gpu"], "python output.py {x}", ["00", size, "000", "0000"], **keys)
        ended = hub.column("ended")[1]
        next_began = min(began for began in hub.column("began") if began > ended)
        (file,) = (path for path in hub.lab.run_dir().glob("jobs/*/out/model.bin") if path.stat().st_size)
        assert file.stat().st_size == size * 10**6
        return file, (file.parents[1] / "attempts/1/result.json").stat().st_mtime - ended, next_began - ended

    with Hub() as hub:
        hub.add(host := hub.start("gpu", **Machine(hub.root / "nvml.json", cards=1).env))
        bring(1)
        ends = {"the worker": host.processes(WORKER)[0], "the link daemon": hub.own(LINK)[0]}
        before = {name: peak_megabytes(process) for name, process in ends.items()}
        rounds = []
        for _ in range(options.repeats):
            file, ours_s, idle_s = bring(options.megabytes)
            file.unlink()
            os.sync()
            # scp too gets a file that was just written, and so is in memory and not yet on the disk.
            host.run(f"LABQ_OUT=. {shlex.join([hub.small, str(JOBS / 'output.py')])} {options.megabytes}")
            scp_s = hub.time("scp", "-O", "-F", hub.hosts.config, "gpu:model.bin", file)
            rounds.append((ours_s, scp_s, idle_s))
            for path in (file, host.home / "model.bin"):
                path.unlink()
            os.sync()
        grown = {name: peak_megabytes(process) - before[name] for name, process in ends.items()}
    ours, peers, idle = zip(*rounds, strict=True)
    share, size = statistics.median(peer / own for own, peer, _ in rounds), f"{options.megabytes:,} MB"
    speed, peer = f"{share:.0%} of the speed: {spread(ours, 's', 1)}", f"{spread(peers, 's', 1)} for scp"
    yield row(f"an output of {size}, from the job's end until it is home", speed, peer, "80%", share >= 0.8)
    growth = ", ".join(f"{name} {more:.0f} MB" for name, more in grown.items())
    yield row("peak memory, above that for 1 MB", growth, "", "constant", max(grown.values()) < SPARE_MB)
    is_free = all(idle_s < ours_s / 2 for ours_s, _, idle_s in rounds)
    yield row("until the next job has the card", spread(idle, "s"), "", "before the output is home", is_free)


def many(options):
    """Each host has one slot, and the peer is a hub with as many. Jobs sleep, since all share this machine's cores."""

    def span_s(where):
        hub.sweep(where, command, range(jobs), metrics=TIMES, python=hub.small)
        return max(hub.column("ended")) - min(hub.column("began"))

    count, jobs = options.hosts, 8 * options.hosts
    command = "sh -c 'echo began: $(date +%s.%N); sleep 2; echo ended: $(date +%s.%N)' {x}"
    with Hub(LABQ_SLOTS=count) as hub:
        hosts = [hub.start(f"gpu{number}", LABQ_SLOTS=1) for number in range(count)]
        say(f"Added {count} hosts in {hub.add(*hosts):.0f} s.")
        names = [host.name for host in hosts]
        hub.sweep(names, "sleep 1.{x}", range(count), python=hub.small)
        wait_until(lambda: hub.lab.labq("workers", "--json").stdout.count('"ssh_name": "') == count, 300)
        daemons = [*hub.own(LINK), *hub.own("redis-server"), *hub.own("-m results"), *hub.lab.connections()]
        began, used_s = time.monotonic(), sum(map(cpu_s, daemons))
        ours_s = span_s(names)
        load = (sum(map(cpu_s, daemons)) - used_s) / (time.monotonic() - began)
        served = len({job["host"] for job in hub.lab.status()["jobs"]})
        memory, peer_s = megabytes(daemons[0]), span_s([HUB])
    ours = f"{peer_s / ours_s:.0%} of the speed: {ours_s:.1f} s, on {served} hosts"
    peer = f"{peer_s:.1f} s on {count} slots of the hub"
    yield row(f"{jobs} jobs of 2 s on {count} hosts", ours, peer, "all serve", served == count)
    cost = f"{load:.0%} of a core; the link daemon has {memory:.0f} MB"
    yield ["the hub's Redis, consumer, link daemon and ssh meanwhile", cost, "", "", ""]


PARTS = {part.__name__: part for part in (add, first, train, trips, output, many)}


def known_host(stack):
    """A hub whose host has a copy of this environment. Making it takes long, so two parts share it."""
    hub = stack.enter_context(Hub())
    hub.known = hub.start("gpu", is_relayed=True)
    hub.add(hub.known)
    seconds = hub.sweep(["gpu"], "python empty.py {x}", [0])
    say(f"The first run, with the copy of this environment, took {seconds:.0f} s.")
    os.sync()
    return hub


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks hosts", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=48, help="short trainings")
    parser.add_argument("--megabytes", type=int, default=1000, help="of the output")
    parser.add_argument("--hosts", type=int, default=16)
    options, rows = parser.parse_args(), []
    print_machine()
    with ExitStack() as stack:
        options.known = cache(lambda: known_host(stack))
        for name in options.parts:
            for cells in PARTS[name](options):
                say(": ".join(cells[:2]))
                rows.append(cells)
    print_table(["what", "measured", "peer", "target", ""], rows)


if __name__ == "__main__":
    main()
