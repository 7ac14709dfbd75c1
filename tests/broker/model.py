"""What the ledger should do, as plainly as it can be said. It knows nothing of Redis, windows or messages."""

from dataclasses import dataclass, field

RETRIES, MAX_LOST = 1, 1
SSH_NAMES = {"w2": "gpu2", "w3": "gpu3"}  # by worker


@dataclass
class Entry:
    """A job. `pending` stands for both waiting and queued."""

    state: str = "pending"
    attempts: int = 0
    needs: set = field(default_factory=set)
    spent: dict = field(default_factory=lambda: {"failed": 0, "lost": 0})
    is_cancelled: bool = False
    is_pruned: bool = False  # a wish, while it runs
    is_stopped: bool = False  # a wish of `pause --now`, for this attempt
    has_vacated: bool = False
    is_alone: bool = False  # an attempt ran out of memory on a shared card
    since: int | None = None  # its seniority as a waiting group
    ticket: object = None  # of the attempt that runs
    leader: str | None = None
    members: dict = field(default_factory=dict)  # worker -> whether it has reported
    halted: str | None = None
    silent: dict = field(default_factory=dict)  # worker -> whether that has lasted the host_timeout
    late: tuple | None = None  # the ticket of an attempt that was given up for silence, and the losses before it

    @property
    def is_over(self):
        return self.state not in ("pending", "running")

    @property
    def lease_holders(self):
        return {self.leader, *(worker for worker, has_reported in self.members.items() if not has_reported)}


@dataclass
class Call:
    ticket: object
    leader: str
    since: int
    has_offer: bool = False


class Model:
    def __init__(self, jobs):
        self.specs = {job.name: job for job in jobs}
        self.jobs, self.calls = {}, {}
        self.limit = None
        self._clock = 0
        self.resume(jobs)

    def resume(self, jobs):
        self.is_cancelled = self.is_paused = False
        self.crowded = {}  # by stage: the most jobs that may share a card
        for spec in jobs:
            old = self.jobs.get(spec.name)
            if old and not old.is_over:
                old.is_cancelled = False
            elif not old or old.state not in ("succeeded", "pruned"):
                needs = {name for name in (spec.after, spec.behind) if name and not self.jobs[name].is_over}
                self.jobs[spec.name] = Entry(attempts=old.attempts if old else 0, needs=needs)
                if old and old.late:
                    self.jobs[spec.name].late = (old.late[0], 0)
                    self.jobs[spec.name].leader, self.jobs[spec.name].has_vacated = old.leader, old.has_vacated
                if spec.after and self.jobs[spec.after].state == "pruned":
                    self._conclude(spec.name, "pruned")

    @property
    def running(self):
        return [job for job in self.jobs.values() if job.state == "running"]

    @property
    def is_live(self):
        return not self.is_cancelled and not all(job.is_over for job in self.jobs.values())

    @property
    def room(self):
        """How many more jobs may start."""
        return 0 if self.is_paused else max(0, self.limit - len(self.running)) if self.limit else len(self.jobs)

    def pause(self, now):
        self.is_paused = True
        for job in self.running:
            job.is_stopped |= now

    def is_awaited(self, ticket):
        job = self.jobs[ticket.job]
        return job.state == "pending" and not job.needs and ticket.attempt == job.attempts + 1

    def current(self, ticket):
        return job if (job := self.jobs[ticket.job]).ticket == ticket else None

    def claim(self, ticket, worker, members):
        job = self.jobs[ticket.job]
        job.state, job.attempts, job.ticket, job.since = "running", ticket.attempt, ticket, None
        job.is_stopped = job.has_vacated = False
        job.late = None
        job.leader, job.members, job.halted = worker, dict.fromkeys(members, False), None

    def order(self, ticket):
        if not (job := self.current(ticket)):
            return "stale"
        if job.is_cancelled or job.is_pruned or self.is_cancelled:
            return "cancel"
        return "stop" if job.is_stopped else "halt" if job.halted else "go"

    def end_attempt(self, name, verdict):
        job = self.jobs[name]
        job.state, job.ticket, job.members, job.silent = "pending", None, {}, {}
        if verdict in job.spent:
            job.spent[verdict] += 1
        if verdict == "succeeded":
            self._conclude(name, verdict)
        elif job.is_pruned:
            self._conclude(name, "pruned")
        elif job.spent["failed"] > RETRIES or job.spent["lost"] > MAX_LOST:
            self._conclude(name, "failed")
        elif job.is_cancelled or self.is_cancelled:
            self._conclude(name, "cancelled")

    def cancel_job(self, name):
        if (job := self.jobs[name]).state == "pending":
            self._conclude(name, "cancelled")
        job.is_cancelled = True

    def prune(self, name):
        if (job := self.jobs[name]).state == "pending":
            self._conclude(name, "pruned")
        job.is_pruned = True

    def crowd_out(self, name, sharers):
        """The job runs alone from now on, and its stage packs a third less than what failed."""
        stage, most = self.specs[name].stage, max(1, sharers * 2 // 3)
        self.jobs[name].is_alone, self.crowded[stage] = True, min(most, self.crowded.get(stage, most))
        self.end_attempt(name, "crowded")

    def cancel_run(self):
        self.is_cancelled = self.is_cancelled or not all(job.is_over for job in self.jobs.values())
        for job in self.jobs.values():
            if job.state == "pending":
                job.state, job.late = "cancelled", None

    def _conclude(self, name, state):
        self.jobs[name].state = state
        if state != "failed":
            self.jobs[name].late = None
        for child_name, child in self.jobs.items():
            if child.state == "pending" and name in child.needs:
                child.needs.remove(name)
                if self.specs[child_name].after == name and state != "succeeded":
                    self._conclude(child_name, "pruned" if state == "pruned" else "skipped")

    # Hosts by SSH

    def miss_lease(self, name, worker):
        job = self.jobs[name]
        if worker not in SSH_NAMES:
            return self.give_up(name, "lost")
        job.silent.setdefault(worker, False)
        if job.is_cancelled or job.is_pruned or job.is_stopped or self.is_cancelled:
            self.give_up(name, "stopped")
        elif job.halted or job.silent[worker]:
            self.give_up(name, "lost")

    def give_up(self, name, verdict):
        job = self.jobs[name]
        if job.silent and not job.members:
            job.late = (job.ticket, job.spent["lost"])
        self.end_attempt(name, verdict)

    def reinstate(self, ticket):
        """If it is late, and nothing has taken its place."""
        job = self.jobs[ticket.job]
        if job.late and job.late[0] == ticket and not job.needs and not all(it.is_over for it in self.jobs.values()):
            job.state, job.ticket, job.spent["lost"], job.late = "running", ticket, job.late[1], None
            job.is_cancelled = job.is_pruned = job.is_stopped = False
            job.halted = job.since = None

    def hear(self, ticket, worker):
        if job := self.current(ticket):
            job.silent.pop(worker, None)

    # Groups

    def gather(self, ticket, leader, workers):
        """All of the workers or none. An older group takes a younger one's, and that one loses the rest too."""
        job = self.jobs[ticket.job]
        self._clock += 1
        job.since = job.since or self._clock
        rivals = [call for worker, call in self.calls.items() if worker in workers and call.ticket != ticket]
        if any(call.since <= job.since for call in rivals):
            return False
        for call in rivals:
            self.disband(call.ticket)
        kept = {worker: self.calls.get(worker) or Call(ticket, leader, job.since) for worker in workers}
        self.disband(ticket)
        self.calls |= kept
        return True

    def call_of(self, worker, ticket):
        return call if (call := self.calls.get(worker)) and call.ticket == ticket else None

    def disband(self, ticket):
        self.calls = {worker: call for worker, call in self.calls.items() if call.ticket != ticket}
