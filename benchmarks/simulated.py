"""Workers that start no process, but take real messages from the queue and speak to the real ledger."""

import json
import threading
import time

from broker.hosts import Card, Host
from broker.ledger import PRIORITIES, Ledger, list_name
from broker.records import Ticket
from labq.model.attempt import AttemptResult, Verdict
from labq.model.outcome import CauseCode, GpuUse, Outcome
from labq.model.states import State
from labq.reading.scoring import definitions_of

QUEUE = list_name("gpu", PRIORITIES["normal"])


class SimulatedWorker(threading.Thread):
    """Runs one job at a time, for `job_s`, and fails those for which `fails` is true. It claims to have eight cards."""

    def __init__(self, url, number=0, job_s=0.0, fails=lambda job: False):
        super().__init__(daemon=True)
        cards = [Card(index, f"GPU-{number:08x}-{index:027x}", "NVIDIA A100-SXM4-80GB", 80 << 30) for index in range(8)]
        self._host = Host(f"node{number:03d}:12345:abcdef", f"node{number:03d}", ["gpu"], 64, 64, cards)
        self._ledger, self._job_s, self._fails = Ledger(url), job_s, fails
        self._runs, self._beat_at, self._is_stopping = {}, 0.0, False
        self._scored = {}  # by run; with another digest, a resume would read every job's metrics again
        self.starts = []  # Unix times

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self.join()

    def stop(self):
        self._is_stopping = True

    def run(self):
        while not self._is_stopping:
            if time.monotonic() > self._beat_at:
                self._beat()
            if popped := self._ledger.redis.brpop([QUEUE], timeout=1):
                fields = json.loads(json.loads(popped[1])["body"])[1]
                self._attempt(Ticket(*(fields[key] for key in ("run", "job", "stage", "attempt"))))
        self._ledger.leave(self._host.id)

    def _beat(self):
        self._runs, self._beat_at = self._ledger.tick(self._host).runs, time.monotonic() + 1

    def _attempt(self, ticket):
        if ticket.run not in self._runs:
            self._beat()
        if ticket.run not in self._scored:
            self._scored[ticket.run] = definitions_of(self._ledger.entry(ticket.run).plan.stages[ticket.stage])
        generation = self._runs[ticket.run].generation
        where = {"worker": self._host.id, "host": self._host.name, "gpus": [0], "source": "0123456789ab"}
        where["started"] = round(time.time(), 3)
        if not (job := self._ledger.claim(ticket, self._host.id, generation, Outcome(State.RUNNING, **where))):
            return
        self.starts.append(where["started"])
        if self._job_s:
            time.sleep(self._job_s)
        if len({run.owner for run in self._runs.values()}) > 1:
            self._ledger.vacate(ticket)
        use = GpuUse(memory=3 << 30, capacity=80 << 30, jobs=1, busy=0.83)
        where |= {"seconds": 612.345, "gpu_use": use, "scored": self._scored[ticket.run]}
        if self._fails(job):
            outcome = Outcome(cause="exit code 1", cause_code=CauseCode.EXIT_CODE, exit_code=1, **where)
            result = AttemptResult(Verdict.FAILED, outcome)
        else:
            metrics = {"accuracy": 90 + len(self.starts) % 997 / 100, "loss": 0.123456}
            result = AttemptResult(Verdict.SUCCEEDED, Outcome(metrics=metrics, exit_code=0, **where))
        self._ledger.finish(ticket, generation, result)
