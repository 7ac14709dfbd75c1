"""The ledger: the state of runs and jobs in Redis. lua/common.lua describes its keys; this is the way in."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any, cast

from broker import settings, stored
from broker.connection import TIMEOUT_S, LedgerInUse, client_for, reaching
from broker.hosts import Daemon, Host, route
from broker.meeting.notes import HALF_LIFE_S
from broker.records import Holding, Replanned, RunEntry, RunProgress, Share, Silence, Tick, Ticket
from labq.errors import NoBroker
from labq.model import codec
from labq.model.attempt import AttemptResult, Verdict
from labq.model.codec import Json
from labq.model.outcome import Cause, Outcome
from labq.model.packing import limit_after
from labq.model.spec import ALL, Job, Resources
from labq.model.states import JOB_MOVES, RUN_MOVES, Move, State

VERSION = 2  # of the ledger's layout; lua/main.lua upgrades an earlier one
MESSAGE_VERSION = 1
KEEP_S = 3600  # how long a closed run stays readable
TASKS = {"grid": "grid_point", "record": "record_chunk", "train": "train"}

# kombu keeps a list per priority, named by the queue, this separator and the number. 0 is the most urgent.
PRIORITIES = {"high": 0, "normal": 3, "low": 6}
SEPARATOR = ":"

_BATCH = 500
_UPGRADE_WAIT_S = 4.0  # until daemons of the earlier version that were just killed count as gone
_FOR_EVER_S = 1e9  # cjson refuses infinity
_WHOLE_HOST = 8  # cards that `gpus: all` is taken to mean, until a worker has started such a job
_SCRIPTS = "json common messages people turns endings silence attempts runs order controls groups daemons main"


def list_name(queue: str, priority: int) -> str:
    return f"{queue}{SEPARATOR}{priority}" if priority else queue


def script_text() -> str:
    header = [
        f"local VERSION, MESSAGE_VERSION = {VERSION}, {MESSAGE_VERSION}",
        f"local STATES = {{{', '.join(repr(state.value) for state in State)}}}",
        f"local HALF_LIFE_S = {HALF_LIFE_S}",
        f"local PRIORITY_NAMES = {{{', '.join(f'[{level}] = {name!r}' for name, level in PRIORITIES.items())}}}",
        f"local JOB_MOVES, RUN_MOVES = {_spell_moves(JOB_MOVES)!r}, {_spell_moves(RUN_MOVES)!r}",
    ]
    return "\n".join(
        [*header, *((Path(__file__).with_name("lua") / f"{name}.lua").read_text() for name in _SCRIPTS.split())]
    )


def _spell_moves(moves: Mapping[str, Move]) -> str:
    """As `(claim queued running)(...)`. Redis would build a table anew for each call, and a string only once."""
    pairs = ((how, pair) for how, move in moves.items() for pair in product(*move))
    return "".join(f"({how} {' '.join(side.value if side else 'none' for side in pair)})" for how, pair in pairs)


class Ledger:
    """Safe to share between threads. Every method raises NoBroker when Redis does not answer."""

    def __init__(self, url: str, lease_s: float | None = None, timeout_s: float = TIMEOUT_S) -> None:
        self.url = url
        self.lease_s = lease_s or settings.lease_s()
        self.redis = client_for(url, timeout_s)
        self._script = self.redis.register_script(script_text())

    def for_worker(self) -> Ledger:
        """A worker repeats its calls, and waiting for a reply that the network has lost must not use up a lease."""
        return Ledger(self.url, self.lease_s, min(TIMEOUT_S, self.lease_s / 4))

    def call(self, operation: str, **arguments: Any) -> Any:
        """Run one function of the script's `op`."""
        given = {key: value for key, value in arguments.items() if value is not None}
        # cjson refuses a lone surrogate, which a cause has when it quotes a path that is not UTF-8.
        text = json.dumps({"lease_s": self.lease_s, **given}, ensure_ascii=False).encode(errors="replace")
        deadline = time.monotonic() + _UPGRADE_WAIT_S
        while True:
            try:
                with reaching(self.url):
                    return json.loads(self._script(args=[operation, text]))
            except LedgerInUse:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)

    # Producers

    def open(self, entry: RunEntry, limit: int | None = None) -> None:
        """Begin to submit a run, or to resume it. Nothing more of it is published until `seal`.

        `limit` stands in for the plan's `max_parallel`, with 0 for none, if the ledger does not remember the run.
        """
        plan = entry.plan
        self.call(
            "open",
            run=entry.id,
            settings=_run_settings(entry),
            limit=(plan.policy.max_parallel or 0) if limit is None else limit,
            growing=bool(plan.search and plan.search.grows),
            **stored.dump_entry(entry),
        )

    def put_jobs(self, run: str, jobs: Iterable[tuple[Job, Outcome]]) -> None:
        """Add jobs, parents first. One whose outcome is final is recorded as such; any other is to be run."""
        records = (stored.job_record(job, outcome) for job, outcome in jobs)
        while batch := list(islice(records, _BATCH)):
            if not self.call("put_jobs", run=run, jobs=batch):
                raise NoBroker("The broker lost the run while it was being submitted. Submit it again with --resume.")

    def drop_jobs(self, run: str, names: Sequence[str]) -> None:
        for start in range(0, len(names), _BATCH):
            self.call("drop_jobs", run=run, jobs=names[start : start + _BATCH])

    def order(self, run: str, generation: str, stages: Mapping[str, Sequence[str]]) -> None:
        """Have each stage's ready jobs start in this order. Those that it leaves out stay ahead."""
        self.call("order", run=run, generation=generation, stages=stages)

    def seal(self, run: str, first: Sequence[str] = ()) -> None:
        """Let the run's jobs start, those of the stages in `first` before the others'."""
        self.call("seal", run=run, first=first)

    def cancel_job(self, run: str, job: str, why: str) -> bool:
        """False if the job had ended already."""
        return bool(self.call("cancel_job", run=run, job=job, why=why))

    def cancel_run(self, run: str, why: str) -> bool:
        """False if all its jobs had ended already."""
        cancelled = bool(self.call("cancel_run", run=run, why=why))
        self.cancel_rest(run)
        return cancelled

    def cancel_rest(self, run: str) -> None:
        """Cancel the jobs that a cancelled run has not started."""
        while self.call("cancel_rest", run=run):
            pass

    def pause(self, run: str, by: str, *, now: bool = False) -> bool:
        """Start no more of a run's jobs. With `now`, those that run stop and wait again. False if it has ended."""
        return bool(self.call("pause", run=run, by=by, stops=now))

    def unpause(self, run: str, by: str) -> bool:
        """False unless it was paused."""
        return bool(self.call("unpause", run=run, by=by))

    def limit(self, run: str, by: str, limit: int | None) -> bool:
        """Start a job of a run only while fewer than `limit` are running. False if it has ended."""
        return bool(self.call("limit", run=run, by=by, limit=limit or 0))

    # Readers

    def people(self) -> list[Share]:
        """Those with an open run or recent use."""
        return [Share(**each) for _, each in sorted(self.call("people").items())]

    def open_runs(self) -> list[str]:
        with reaching(self.url):
            return sorted(cast("set[str]", self.redis.smembers("labq:runs")))

    def open_entries(self) -> list[RunEntry]:
        return list(filter(None, map(self.entry, self.open_runs())))

    def needs_worker(self) -> bool:
        """Whether any open run does."""
        return any((progress := self.progress(run)) and progress.needs_worker for run in self.open_runs())

    def entry(self, run: str) -> RunEntry | None:
        """The submitter's shell and mail password are not sent to a host that is reached by SSH."""
        fields = ["about", "secrets", "generation", *([] if settings.has_hub() else ["home_secrets"])]
        with reaching(self.url):
            found = cast("list[str]", self.redis.hmget(f"labq:run:{run}", fields))
        return stored.load_entry(run, dict(zip(fields, found, strict=True))) if found[0] else None

    def progress(self, run: str) -> RunProgress | None:
        reply = self.call("read", run=run, cursor=0, limit=0)
        return stored.load_progress(reply) if reply else None

    def changes(self, run: str, cursor: int) -> tuple[RunProgress | None, dict[str, Outcome], int]:
        """A run's progress, the jobs that moved between `cursor` and then, and the next cursor."""
        moved: dict[str, Outcome] = {}
        while reply := self.call("read", run=run, cursor=cursor, limit=_BATCH):
            # The jobs that a cancelled run never started have the same record, and may be a million.
            outcomes = {record: stored.load_outcome(record) for record in set(reply["jobs"].values()) if record}
            moved.update((name, outcomes[record]) for name, record in reply["jobs"].items() if record)
            cursor += reply["read"]
            if reply["read"] < _BATCH:
                return stored.load_progress(reply), moved, cursor
        return None, {}, 0

    def latest_changes(self, run: str, count: int) -> dict[str, Outcome]:
        """The jobs that a run's last `count` changes moved."""
        with reaching(self.url):
            made = self.redis.llen(f"labq:run:{run}:changes")
        return self.changes(run, max(0, made - count))[1]

    def leased_jobs(self, run: str) -> list[str]:
        """The jobs of a run that are under way, or next."""
        with reaching(self.url):
            leases = cast("list[str]", self.redis.zrange("labq:leases", 0, -1))
        return sorted({lease.split("/")[1] for lease in leases if lease.startswith(f"{run}/")})

    def outcome(self, run: str, job: str) -> Outcome | None:
        with reaching(self.url):
            record = cast("str | None", self.redis.hget(f"labq:run:{run}:jobs", job))
        return stored.load_outcome(record) if record else None

    def silences(self, run: str) -> dict[str, Silence]:
        """By running job whose host by SSH has not been heard for a lease."""
        return {job: Silence(**each) for job, each in self.call("silences", run=run).items()}

    def sought(self) -> set[str]:
        """The hosts by SSH that may still run a job, and have not heard what became of it."""
        return set(self.call("sought"))

    def refusals(self, run: str) -> dict[str, str]:
        """Why workers have left this run's jobs to others."""
        with reaching(self.url):
            found = cast("dict[str, str]", self.redis.hgetall(f"labq:run:{run}:refusals"))
        return {worker: json.loads(text) for worker, text in found.items()} | self.bars(run)

    def bars(self, run: str) -> dict[str, str]:
        """The workers that are barred from this run or set aside for all, and why."""
        return dict(self.call("bars", run=run))

    def why_set_aside(self, worker: str, owner: str) -> str | None:
        return self.call("set_aside", worker=worker, owner=owner) or None

    def hosts(self) -> list[Host]:
        """The live workers."""
        return [codec.loads(Host, text) for _, text in sorted(self.call("daemons", role="hosts").items())]

    def consumers(self) -> list[Daemon]:
        """The live ones."""
        return [codec.loads(Daemon, text) for _, text in sorted(self.call("daemons", role="consumers").items())]

    # Workers

    def claim(
        self,
        ticket: Ticket,
        worker: str,
        generation: str,
        outcome: Outcome,
        members: Sequence[str] = (),
        holding: Holding | None = None,
        ssh_names: Mapping[str, str] | None = None,
    ) -> Job | None:
        """Start an attempt's lease, and those of a group's other workers. `ssh_names` is by worker.

        None if the message is stale: a duplicate, or of a cancelled or paused run. Also None if it is another
        person's turn, and the message is then back in the queue.
        """
        given: Json = {
            "worker": worker,
            "generation": generation,
            "outcome": stored.dump_outcome(outcome),
            "members": members,
        }
        given["hosts"] = ssh_names or None
        if holding:
            amount = max(1, int(1000 * (holding.cards or holding.slots) + 1e-6))
            given["held"] = {"unit": "cards" if holding.cards else "slots", "amount": amount}
        reply = self.call("claim_group" if members else "claim", **vars(ticket), **given)
        if reply["answer"] == "replanned":
            raise Replanned
        return codec.loads(Job, reply["spec"]) if reply["answer"] == "claimed" else None

    def job(self, run: str, name: str) -> Job | None:
        """A job that has not succeeded yet."""
        with reaching(self.url):
            spec = cast("str | None", self.redis.hget(f"labq:run:{run}:specs", name))
        return codec.loads(Job, spec) if spec else None

    def some_jobs(self, run: str, most: int) -> list[Job]:
        """Of those that have not succeeded yet."""
        with reaching(self.url):
            specs = islice(self.redis.hscan_iter(f"labq:run:{run}:specs", count=_BATCH), most)
            return [codec.loads(Job, spec) for _, spec in specs]

    def hold(
        self, ticket: Ticket, generation: str, urgent_lists: Sequence[str], put_off: Iterable[Ticket] = ()
    ) -> bool:
        """Keep a message that does not fit yet.

        False if it is stale, if one of `urgent_lists` has work, or if it is another person's turn: with a message in
        the queue, or with one of those that the worker has `put_off` for this one.
        """
        given = {"generation": generation, "urgent_lists": urgent_lists, "put_off": list(map(vars, put_off))}
        return bool(self.call("hold", **vars(ticket), **given))

    def give_back(self, ticket: Ticket, delay_s: float = 0, *, unfit: bool = False) -> None:
        """`unfit` says that this worker could not run the job even if it were idle."""
        self.call("give_back", **vars(ticket), delay_s=delay_s, unfit=unfit)

    def vacate(self, ticket: Ticket) -> None:
        """Take what an attempt has held off its owner's account, ahead of `finish`."""
        self.call("vacate", **vars(ticket))

    def refuse(self, run: str, worker: str, why: str | None) -> None:
        """Tell a run's owner why a worker leaves its jobs to others, or with None that it no longer does."""
        self.call("refuse", run=run, worker=worker, why=why and json.dumps(why))

    def finish(self, ticket: Ticket, generation: str, result: AttemptResult) -> State | None:
        """End an attempt. Returns the job's state, or None if the attempt no longer counts."""
        verdict, outcome = result.verdict, result.outcome
        max_per_card = limit_after(outcome) if verdict is Verdict.CROWDED else None
        state = self.call(
            "finish",
            **vars(ticket),
            generation=generation,
            verdict=verdict.value,
            worker=outcome.worker,
            outcome=stored.dump_outcome(outcome),
            max_per_card=max_per_card,
        )
        if state == "replanned":
            raise Replanned
        return State(state) if state else None

    # Workers and consumers

    def tick(self, daemon: Daemon, attempts: Iterable[Ticket] = ()) -> Tick:
        """A heartbeat: renew this daemon's leases, and reap everybody's expired ones."""
        role, running = "hosts" if isinstance(daemon, Host) else "consumers", [vars(ticket) for ticket in attempts]
        host = daemon.ssh_name if isinstance(daemon, Host) else None
        reply = self.call("tick", daemon=daemon.id, role=role, record=codec.dumps(daemon), attempts=running, host=host)
        return codec.from_plain(Tick, {**reply, "join_request": json.loads(reply.get("join_request", "null"))})

    def leave(self, daemon: str) -> None:
        self.call("leave", daemon=daemon)

    def forget_host(self, name: str) -> None:
        """Send the running jobs of a host by SSH back to the queue, at no cost."""
        self.call("forget_host", host=name)

    # Consumers

    def events(self, after: str | None, wait_s: float) -> tuple[set[str], str]:
        """The runs that changed since the event `after`, waiting a while for one, and the last event's id."""
        with reaching(self.url), self.redis.pipeline(transaction=False) as ask:
            ask.xread({"labq:events": after or "$"}, count=1, block=max(1, int(wait_s * 1000)) if after else None)
            ask.xrange("labq:events", min=_next_id(after) if after else "+")
            # Asking for the newest entry as well keeps the cursor right when Redis was wiped or its clock set back.
            ask.xrevrange("labq:events", count=1)
            _, entries, newest = ask.execute()
        latest = newest[0][0] if newest else "0-0"
        cursor = min(entries[-1][0] if entries else after or latest, latest, key=lambda id: [*map(int, id.split("-"))])
        return {fields["run"] for _, fields in entries if "run" in fields}, cursor

    def lease_run(self, run: str, consumer: str) -> bool:
        return bool(self.call("lease_run", run=run, consumer=consumer))

    def release_run(self, run: str, consumer: str) -> None:
        self.call("lease_run", run=run, consumer=consumer, lease_s=0)

    def noted(self, run: str, number: int) -> None:
        """The run's log has its notes up to this one."""
        self.call("noted", run=run, number=number)

    def set_bars(self, run: str, generation: str, bars: dict[str, str]) -> None:
        self.call("set_bars", run=run, generation=generation, bars=bars)

    def blame(self, worker: str, owner: str, project: str, cause: str) -> None:
        """Note that a project's jobs work elsewhere and fail on this worker. lua/turns.lua says what follows."""
        self.call("blame", worker=worker, owner=owner, project=project, cause=cause)

    def prune_jobs(self, run: str, names: Sequence[str], cause: Cause) -> None:
        self.call("prune_jobs", run=run, jobs=names, cause=codec.to_plain(cause))

    def stop_growing(self, run: str, generation: str) -> None:
        """A search has all its points, so the run is done when their jobs are."""
        self.call("stop_growing", run=run, generation=generation)

    def mark_finished(self, run: str, generation: str, remarks: str = "") -> bool:
        return bool(self.call("mark_finished", run=run, generation=generation, remarks=json.dumps(remarks)))

    def close(self, run: str, generation: str) -> bool:
        """Let a finished run go. False if it was resumed meanwhile."""
        return bool(self.call("close", run=run, generation=generation, keep_s=KEEP_S))


def _run_settings(entry: RunEntry) -> Json:
    """All that the script knows of a run's plan."""
    plan, policy = entry.plan, entry.plan.policy
    cards = {name: _cards_asked(stage.resources) for name, stage in plan.stages.items()}
    hosts = None if settings.broker_url() else policy.hosts  # on a shared broker, every worker is `local`
    found = {
        "label": re.sub(r"[^\w.-]", "_", entry.label, flags=re.ASCII),
        "owner": entry.owner,
        "task": TASKS[plan.kind],
        "fixed": ", ".join(f"{k}={v}" for k, v in plan.params.items())[:600],
        "queue": policy.queue,
        "priority": PRIORITIES[policy.priority],
        "list": list_name(route(policy.queue, hosts), PRIORITIES[policy.priority]),
        "host_timeout_s": min(policy.host_timeout_s, _FOR_EVER_S),
        "retries": policy.retries,
        "max_lost": policy.max_lost,
        "fail_fast": policy.fail_fast,
        "stages": list(plan.stages),
        "cardless": 0 in cards.values(),
        "cards": cards,
    }
    if hosts:
        found |= {"hosts": hosts, "route": route(policy.queue, hosts)}
    if policy.max_parallel:
        found["max_parallel"] = policy.max_parallel
    return found


def _cards_asked(request: Resources) -> int:
    if request.gpu_ids == []:
        return 0
    count = (request.ranks or 1) if request.gpus is None else request.gpus
    return (_WHOLE_HOST if count == ALL else count) * request.nodes


def _next_id(event: str) -> str:
    """The least id above this one. Redis 6.0 has no exclusive ranges."""
    milliseconds, number = event.split("-")
    return f"{milliseconds}-{int(number) + 1}"
