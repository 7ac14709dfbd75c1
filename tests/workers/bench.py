"""Drives the real runner without a worker: `Bench` makes attempts in a temporary run directory."""

import json
import os
import secrets
import sys
import textwrap
from contextlib import suppress

import psutil
import pytest

from labq.model.paths import JobDir
from tests.waiting import wait_until
from workers.launch import Launch
from workers.running import Runner
from workers.warm.command import parse
from workers.warm.parents import RUNNER
from workers.warm.profiles import ImportProfile
from workers.warm.starts import STARTS


class Bench:
    def __init__(self, root):
        self.root = root
        self.src = root / "run dir" / "src"
        self.src.mkdir(parents=True)
        self.job = JobDir(root / "run dir" / "job")
        self.python = sys.executable
        self.attempt = None  # the latest
        self.run_key = ""  # with one, parents are used
        self.is_taught = False  # even a script's first job is forked, as if an earlier one had imported nothing
        self._tag = secrets.token_hex(8)
        self._runners = []

    def write(self, name, text, root=None):
        path = (root or self.src) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def launch(self, code=None, *, env=None, **changes):
        """The next attempt, of Python `code` unless `argv` or `function` is given."""
        number = self.job.last_attempt() + 1
        self.attempt = self.job.begin_attempt(number)
        defaults = {
            "python": self.python,
            "argv": code and [self.python, "-c", textwrap.dedent(code)],
            "function": None,
            "params": {},
            "cwd": self.src,
            "env": {"PATH": os.environ["PATH"], "BENCH": self._tag, **(env or {})},
            "run_dir": self.src.parent,
            "job": self.job,
            "attempt": number,
            "out": self.job.out,
            "source": None,
            "timeout_s": None,
            "grace_s": 600.0,  # beyond the tests' own timeout, so that a test which sits it out fails
            "lease_s": 600.0,
            "run_key": self.run_key,
        }
        if code and self.is_taught:
            defaults["argv"] = [self.python, self.write(f"job{number}.py", code).name]
        launch = Launch(**defaults | changes)
        argv = [launch.python, str(RUNNER / "call.py")] if launch.function else launch.argv
        if self.is_taught and (parsed := parse(argv, launch.python)):
            STARTS._script(launch, parsed[0]).profile = ImportProfile()
        return launch

    def start(self, code=None, **changes):
        self._runners.append(Runner(self.launch(code, **changes)))
        return self._runners[-1]

    def run(self, code=None, **changes):
        return self.start(code, **changes).wait()

    def output(self, code=None, **changes):
        """The log of a job that must succeed."""
        ended = self.run(code, **changes)
        assert ended.code == 0, (ended, self.log)
        return self.log

    @property
    def log(self):
        return self.attempt.log.read_text()

    @property
    def logged(self):
        return [json.loads(line) for line in self.attempt.logged.read_text().splitlines()]

    @property
    def returned(self):
        return json.loads(self.attempt.returned.read_text())

    def wait_for(self, text, times=1):
        wait_until(lambda: self.log.count(text) >= times, f"{text!r} in the job's log", 120)

    def survivors(self):
        """The live processes that this bench's jobs started. A forked runner may still be on its way out."""
        ended = {runner.pid for runner in self._runners if runner._exit and self.run_key}
        parents = {process.pid for process in self.parents()}
        return [process for process in self._processes() if process.pid not in ended | parents]

    def parents(self):
        found = []
        for process in self._processes():
            with suppress(psutil.Error):
                if process.ppid() == os.getpid() and not process.environ().get("LABQ_RUNNER", "").strip("-"):
                    found.append(process)
        return found

    def _processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("BENCH") == self._tag:
                    found.append(process)
        return found

    def close(self):
        for process in self._processes():
            with suppress(psutil.Error):
                process.kill()
        for runner in self._runners:
            runner.stop()
            runner.wait()
        STARTS.keep_only(())


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("LABQ_HOME", str(tmp_path / "home"))
    bench = Bench(tmp_path)
    yield bench
    bench.close()


@pytest.fixture(params=["new", "forked"])
def either_start(request, bench):
    """Runs a test with a new interpreter for runner and job, and with both forked from a parent."""
    if request.param == "forked":
        bench.run_key, bench.is_taught = str(bench.root), True
