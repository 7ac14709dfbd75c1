"""The work of a chaos run. Each user submits one kind of run after another, and resumes only for a good reason."""

import itertools
import json
import shutil
import threading
import time
from pathlib import Path

import yaml

from labq.errors import ExitCode
from tests.chaos.cluster import PATIENCE_S, RUN_DIR
from tests.lab import read_csv
from tests.waiting import wait_until

CHUNKS, FRAMES = 6, 5
STUCK_S = 300  # from the last fault to the end of a run

_METRICS = {"number": "number: {}", "by": "by: {}"}
_COMMAND = {"command": "python job.py {x}", "metrics": _METRICS}


def _grid(*natures):
    return {"grid": {"x": [f"{nature}-{number}" for number, nature in enumerate(natures)]}}


_STAGES = {"train": _COMMAND, "test": {"after": "train", "command": "python job.py plain-1 {x} {train.out}"}}
_DATASET = {"ds_dir": "data", "function": "job.frames", "n_chunks": CHUNKS, "n_frames_per_chunk": FRAMES}
KINDS = {
    "grid": _COMMAND | _grid(*["plain", "long", "stubborn", "bulky", "flaky", "plain"] * 2),
    "stages": {"stages": _STAGES} | _grid("bulky", "plain", "flaky", "plain", "hopeless"),
    "record": _DATASET,
    "group": _COMMAND | _grid("plain", "flaky") | {"ddp": {"ranks": 2}},
    "spread": _COMMAND | _grid("plain", "long", "flaky", "stubborn") | {"ddp": {"ranks": 2, "nodes": 2}},
    "pinned": _COMMAND | _grid("bulky", "plain", "bulky", "flaky", "bulky"),
}


class Submission:
    """One run, with a project folder of its own."""

    def __init__(self, cluster, kind, number):
        self.cluster, self.kind, self.name = cluster, kind, f"{kind}-{number}"
        self.project = cluster.dir / self.name
        self.dir = self.project / RUN_DIR
        self.lock = threading.Lock()  # held to cancel it, to resume it, and to declare it over
        self.is_over = False
        self.needs_resume = False  # it was cancelled, or its producer could not submit all of it
        self.cancels = []  # when each had returned, and every job's attempts at that time
        self.resumes = []  # times
        self.project.mkdir()
        shutil.copy(Path(__file__).with_name("job.py"), self.project)
        policy = {"source": ".", "retries": 1, "max_lost": 1000, "grace": "0.5s"}
        policy |= {"env": {"CHAOS_RUN": self.name}, **cluster.keys_for(kind, number)}
        work = KINDS.get(kind) or _COMMAND | _grid(*["probe"] * cluster.cards)
        (self.project / "sweep.yaml").write_text(yaml.safe_dump(work | policy))
        module = "producers.record" if kind == "record" else "producers.grid"
        self.producer = cluster.spawn("python", "-m", module, "sweep.yaml", cwd=self.project, LABQ_USER=self.name)

    @property
    def is_accepted(self):
        return (self.dir / "run.json").exists()

    @property
    def id(self):
        return json.loads((self.dir / "run.json").read_text())["id"]

    def rows(self):
        return read_csv(self.dir / "results.csv")

    def resume(self, *flags):
        self.resumes.append(time.time())
        return self.cluster.spawn("labq", "resume", self.dir, *flags, cwd=self.project)

    def note_exit(self, command):
        assert command.returncode <= ExitCode.FAILED or command.returncode == ExitCode.NO_BROKER, (
            f"a command for {self.name} exited with code {command.returncode}; see {command.log}"
        )
        if command.returncode not in (ExitCode.OK, ExitCode.FAILED):
            self.needs_resume = True

    def see_through(self):
        deadline = time.monotonic() + STUCK_S
        while not self._step():
            if not (self.cluster.witness / "calm").exists():  # a group may rightly wait while workers keep failing
                deadline = time.monotonic() + STUCK_S
            assert time.monotonic() < deadline, f"{self.name} is stuck"
            time.sleep(0.1)

    def _step(self):
        if self.is_accepted and not (self.project / "edited").exists():
            (self.project / "job.py").write_text("def frames(seed, n_frames): pass\nraise SystemExit('edited')\n")
            (self.project / "edited").touch()
        if self.producer.poll() is None:
            return False
        with self.lock:
            self.note_exit(self.producer)
            if self.is_accepted:
                progress = self.cluster.patiently(lambda ledger: ledger.progress(self.id))
                if progress and not progress.phase.is_over:
                    return False
                finished = self.dir / "_finished.txt"
                if not finished.exists() or any(row["state"] == "cancelled" for row in self.rows()):
                    assert self.needs_resume, f"{self.name} ended with jobs left over, and nobody had stopped it"
                    self.needs_resume, self.producer = False, self.resume()
                    return False
            assert self.is_accepted or self.needs_resume, f"{self.name} was not submitted; see {self.producer.log}"
            self.is_over = True
            return True


class Users:
    def __init__(self, cluster):
        self.submissions = []
        self._cluster = cluster
        self._stopping, self._numbers = False, itertools.count()
        self._threads = [cluster.thread(self._keep_submitting, kind) for kind in cluster.kinds]

    def live(self):
        return [each for each in self.submissions if not each.is_over]

    def submit(self, kind):
        self.submissions.append(submission := Submission(self._cluster, kind, next(self._numbers)))
        return submission

    def adopt(self, submission):
        self._threads.append(self._cluster.thread(submission.see_through))

    def wait_until_busy(self):
        log = self._cluster.witness / "jobs.jsonl"
        wait_until(lambda: log.exists() and log.stat().st_size, "the first job to start", PATIENCE_S)

    def finish(self):
        self._stopping = True
        for thread in self._threads:
            thread.join()

    def _keep_submitting(self, kind):
        has_one = False
        while not (self._stopping and has_one):
            (submission := self.submit(kind)).see_through()
            has_one |= submission.is_accepted
