"""What benchmarks share: a throwaway project with its own cluster, clocks, and Markdown tables."""

import compileall
import csv
import json
import os
import platform
import resource
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from broker.ledger import Ledger

JOBS = Path(__file__).with_name("jobs")
PACKAGES = ("labq", "broker", "workers", "producers", "results")
SLOTS = 2

signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the daemons are taken down


@dataclass(frozen=True)
class Timed:
    began: float  # Unix time
    seconds: float
    cpu_s: float  # of the command, and of the children that it waited for
    output: str


class Project(ExitStack):
    """A folder with the scripts of jobs/. Until `start_redis`, labq uses a local cluster that has never run before."""

    bin = Path(sys.executable).parent

    def __init__(self, **env):
        super().__init__()
        compile_labq()
        self.root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        self.dir = shutil.copytree(JOBS, self.root / "project", ignore=shutil.ignore_patterns("__pycache__"))
        self.env = self.inherited() | {
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
            "LABQ_HOME": str(self.root / "home"),
            "LABQ_SLOTS": str(SLOTS),
            "LABQ_IDLE_S": "900",
            "OMP_NUM_THREADS": "1",
            "MKL_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            **env,
        }
        self.callback(self._take_down)

    def inherited(self):
        return {name: value for name, value in os.environ.items() if not name.startswith(("LABQ_", "CELERY_"))}

    def run(self, *argv, input=None, code=0):
        before, began, clock = _children_cpu_s(), time.time(), time.monotonic()
        done = subprocess.run(
            list(map(str, argv)), cwd=self.dir, env=self.env, input=input or "", capture_output=True, text=True
        )
        timed = Timed(began, time.monotonic() - clock, _children_cpu_s() - before, done.stdout)
        if done.returncode != code:
            raise RuntimeError(f"{' '.join(map(str, argv))} exited with {done.returncode}:\n{done.stderr[-3000:]}")
        return timed

    def grid(self, *flags, **keys):
        (self.root / "sweep.yaml").write_text(json.dumps({"output": str(self.root / "runs"), **keys}))
        return self.run("labq", "grid", self.root / "sweep.yaml", *flags)

    def last_run(self):
        return max(path for path in (self.root / "runs").glob("[0-9]*") if path.is_dir())

    def results(self):
        with open(self.last_run() / "results.csv", newline="") as file:
            return list(csv.DictReader(file))

    def start(self, *argv):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        child = subprocess.Popen(argv, cwd=self.root, env=self.env, start_new_session=True, **quiet)
        self.callback(child.wait)
        self.callback(child.kill)
        return psutil.Process(child.pid)

    def start_redis(self):
        """One that persists, as the local cluster's does."""
        self.env["LABQ_BROKER"] = f"redis+socket://{self.root}/redis.sock"
        self.redis = self.start(
            "redis-server", "--port", "0", "--unixsocket", "redis.sock", "--appendonly", "yes", "--save", ""
        )
        wait_until((self.root / "redis.sock").exists)
        self.ledger = Ledger(self.env["LABQ_BROKER"])

    def start_worker(self):
        self.worker = self.start("celery", "-A", "workers", "worker", "-Q", "gpu")
        wait_until(self.ledger.hosts)

    def start_consumer(self):
        self.consumer = self.start("python", "-m", "results")
        wait_until(self.ledger.consumers)

    def stand(self):
        """Start a standing cluster."""
        self.start_redis()
        self.start_worker()
        self.start_consumer()
        return self

    def _take_down(self):
        if "LABQ_BROKER" not in self.env and (self.root / "home").exists():
            self.run("labq", "down")


@cache
def compile_labq():
    """As pip does at an install. With PYTHONDONTWRITEBYTECODE, every process would compile a checkout anew."""
    for package in PACKAGES:
        compileall.compile_dir(JOBS.parents[1] / package, quiet=2)


def _children_cpu_s():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def cpu_s(process):
    """Its own, without its children's."""
    return sum(process.cpu_times()[:2])


def megabytes(process):
    return process.memory_info().rss / 1e6


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def wait_until(condition, timeout_s=1800):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("gave up waiting")
        time.sleep(0.02)
    return value


def spread(values, unit, digits=2):
    """The median, and the range if there is one."""
    middle = f"{statistics.median(values):,.{digits}f} {unit}"
    return middle if len(values) == 1 else f"{middle} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def met(is_met):
    return "met" if is_met else "**missed**"


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")
    print(flush=True)


def print_machine():
    memory, cores = psutil.virtual_memory().total / 2**30, len(os.sched_getaffinity(0))
    print(
        f"{cores} cores ({platform.machine()}), {memory:.0f} GiB, Python {platform.python_version()}; "
        f"load average {os.getloadavg()[0]:.1f} at the start.\n",
        flush=True,
    )


def say(text):
    print(text, file=sys.stderr, flush=True)
