"""A user's terminal and the daemons behind it, all real. conftest.py has the fixtures."""

import csv
import json
import os
import secrets
import shutil
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil
import redis
import yaml

from broker.ledger import Ledger
from tests.waiting import wait_until
from workers.rendezvous import reserve_port

BIN = Path(sys.executable).parent
MARK = "LAB_UNDER_TEST"  # a variable that every process of one Lab inherits

_reserved = []


def free_port():
    """A port that a server may listen on, again and again, and that the system gives to no other test."""
    _reserved.append(holder := reserve_port())
    return holder.getsockname()[1]


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class Lab:
    """`dir` is the project and the working directory. Until `start_redis`, commands use a local cluster of its own."""

    def __init__(self, root, **env):
        self.root = Path(root)
        self.dir = self.root / "project"
        self.dir.mkdir()
        self.mark = secrets.token_hex(8)
        ours = ("LABQ_", "CELERY_", "CUDA_VISIBLE_DEVICES", "OMP_", "MKL_", "PYTEST_", "COLUMNS", "LINES")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        self.env |= {
            MARK: self.mark,
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "LABQ_HOME": str(self.root / "home"),
            "LABQ_LOCKS": str(self.root / "locks"),
            "LABQ_USER": "tester",
            "LABQ_SLOTS": "2",
            "CUDA_VISIBLE_DEVICES": "",
            **env,
        }
        self.redis = None
        self.prefix = []  # a command that runs each of its commands, as under another account
        self._children = []

    # The project

    def write(self, name, text):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def config(self, file="sweep.yaml", /, **keys):
        self.write(file, yaml.safe_dump(keys, sort_keys=False))
        return file

    def run_dir(self, number=-1):
        return sorted(path for path in (self.dir / "runs").glob("[0-9]*") if path.is_dir())[number]

    def results(self, run=None):
        return read_csv((run or self.run_dir()) / "results.csv")

    def summary(self, run=None):
        return read_csv((run or self.run_dir()) / "summary.csv")

    def lines(self, name):
        """The lines of a file that jobs append to."""
        path = self.dir / name
        return path.read_text().splitlines() if path.exists() else []

    # Commands

    def run(self, *argv, code=0, timeout=150, **env):
        done = subprocess.run(
            [*self.prefix, *map(str, argv)],
            cwd=self.dir,
            env=self._env(env),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        assert "\nTraceback" not in "\n" + done.stderr or "call" in argv, done.stderr
        return done

    def labq(self, *arguments, **options):
        return self.run("labq", *arguments, **options)

    def spawn(self, *argv, cwd=None, **env):
        """Start a process in a session of its own. `.log` is the file with its output."""
        log = self.root / f"{len(self._children)}-{Path(str(argv[0])).name}.log"
        with open(log, "ab") as file:
            child = subprocess.Popen(
                [*self.prefix, *map(str, argv)],
                cwd=cwd or self.dir,
                env=self._env(env),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        child.log = log
        self._children.append(child)
        return child

    def submit(self, config="sweep.yaml", *arguments, verb="grid", **env):
        """Submit without waiting, and return the run directory."""
        return Path(self.labq(verb, config, "--detach", *arguments, **env).stdout.strip())

    def status(self, run=None):
        return json.loads(self.labq("status", run or self.run_dir(), "--json").stdout)

    def finished(self, run=None, timeout=90):
        """Wait for a run's end, and return the rows of its results.csv."""
        run = run or self.run_dir()
        wait_until((run / "_finished.txt").exists, f"{run.name} to finish", timeout)
        return self.results(run)

    def wait_closed(self):
        """Wait until the consumer has let the latest run go, and so will send no more mail."""
        run_id, ledger = json.loads((self.run_dir() / "run.json").read_text())["id"], self.ledger
        wait_until(lambda: run_id not in ledger.open_runs(), "the run to close")

    def _env(self, changes):
        return {name: str(value) for name, value in (self.env | changes).items() if value is not None}

    # A shared cluster

    def start_redis(self, *options):
        """Start a persistent Redis on loopback, and make it the broker. A second call starts the same one again."""
        url = self.env.setdefault("LABQ_BROKER", f"redis://127.0.0.1:{free_port()}/0")
        port = url.rpartition(":")[2].partition("/")[0]
        (data := self.root / "redis").mkdir(exist_ok=True)
        # With `everysec`, a busy disk makes Redis answer before it has written, and a kill would lose that.
        persistence = ["--appendonly", "yes", "--appendfsync", "no", "--save", ""]
        flags = ["--bind", "127.0.0.1", "--port", port, *persistence, *options]
        self.redis = self.spawn(shutil.which("redis-server", path=self.env["PATH"]) or "redis-server", *flags, cwd=data)

        def answers():
            assert self.redis.poll() is None, self.redis.log.read_text()
            with suppress(redis.ConnectionError), redis.Redis.from_url(url) as client:
                return client.ping()

        wait_until(answers, "Redis to answer")
        return self.redis

    @property
    def ledger(self):
        return Ledger(self.env["LABQ_BROKER"], float(self.env.get("LABQ_LEASE_S", 30)))

    @property
    def local_ledger(self):
        return Ledger(f"redis+socket://{next(self.root.glob('home/*/redis.sock'))}")

    def start_worker(self, queue="gpu", *, wait=True, **env):
        worker = self.spawn("celery", "-A", "workers", "worker", "-Q", queue, cwd=self.root, **env)
        if wait:
            self.wait_for(worker)
        return worker

    def wait_for(self, worker):
        ledger = self.ledger

        def has_joined():
            assert worker.poll() is None, worker.log.read_text()
            return any(host.pid == worker.pid for host in ledger.hosts())

        wait_until(has_joined, "a worker to join", 60)

    def start_consumer(self, **env):
        consumer, ledger = self.spawn("python", "-m", "results", cwd=self.root, **env), self.ledger
        wait_until(lambda: any(each.pid == consumer.pid for each in ledger.consumers()), "the consumer", 60)
        return consumer

    # Cleaning up

    def processes(self):
        """All that descend from this Lab. Redis overwrites its environment, but stays in its folder."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARK) == self.mark or Path(process.cwd()).is_relative_to(self.root):
                    found.append(process)
        return [process for process in found if process.pid != os.getpid() and is_alive(process.pid)]

    def running(self, words):
        """Those with these words in their command line."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                if words in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def connections(self, words=""):
        """The ssh processes that hold one open. Some releases of OpenSSH rename them."""
        masters = {*self.running("[mux]"), *self.running("-oControlMaster=yes")}
        return [process for process in self.running(words) if process in masters]

    def close(self):
        def all_gone():
            left = self.processes()
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
            return not left

        wait_until(all_gone, "the test's processes to die")
        for child in self._children:
            child.wait()
        for log in [*self.root.glob("*.log"), *self.root.glob("home/*/*.log")]:  # shown if the test fails
            print(f"--- {log}\n{log.read_text(errors='replace')[-3000:]}")
