"""The promises, checked against the log that the jobs keep themselves. Each check yields its violations."""

import json
import math
import pickle
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from tests.chaos.cluster import LEASE_S
from tests.chaos.job import BEAT_S
from tests.chaos.users import CHUNKS, FRAMES, KINDS

OVERLAP_S = 2.0  # of its own running time, that a cut-off attempt may share with its successor


@dataclass
class Rank:
    """One process of one attempt, with its descendants."""

    worker: str
    cards: list
    size: int
    times: list = field(default_factory=list)  # of its lines in the log
    how: str | None = None  # it ended, if it did so by itself
    input_by: int | None = None  # the attempt whose output it was given, or 0 if that was not whole


class History:
    def __init__(self, cluster):
        self.jobs = defaultdict(lambda: defaultdict(dict))  # run/job -> attempt -> rank -> Rank
        self.doubles, self.owner = [], cluster.env["LABQ_USER"]
        path = cluster.witness / "jobs.jsonl"
        for line in map(json.loads, path.read_text().splitlines() if path.exists() else []):
            ranks = self.jobs[line["job"]][line["attempt"]]
            if line["event"] == "start":
                if line["rank"] in ranks:
                    self.doubles.append(f"{line['job']}: attempt {line['attempt']} was started twice")
                ranks[line["rank"]] = Rank(line["worker"], line["cards"], line["size"])
            ranks[line["rank"]].times.append(line["at"])
            ranks[line["rank"]].how = line.get("how", ranks[line["rank"]].how)
            ranks[line["rank"]].input_by = line.get("by", ranks[line["rank"]].input_by)

    def of(self, run):
        return {Path(job).name: attempts for job, attempts in self.jobs.items() if job.startswith(f"{run.name}/")}


def _began(ranks):
    return min(rank.times[0] for rank in ranks.values())


def is_whole(ranks):
    return bool(ranks) and all(rank.size == len(ranks) for rank in ranks.values())


def every_job_ends_as_it_deserves(run, jobs, hits):
    """Faults cost no retry, and the jobs ran the source as submitted: it was spoilt as soon as it was frozen."""
    config, rows = KINDS.get(run.kind, {}), run.rows()
    planned = config.get("n_chunks") or len(config.get("grid", {}).get("x", [])) * len(config.get("stages", "1"))
    if planned and len(rows) != planned:
        yield f"has {len(rows)} rows for {planned} jobs"
    for row in rows:
        deserved = "succeeded" if "hopeless" not in row["job"] else "failed" if row["stage"] == "train" else "skipped"
        stored = json.loads((run.dir / "jobs" / row["job"] / "result.json").read_text())
        if {row["state"], stored["state"]} != {deserved}:
            yield f"{row['job']} is {row['state']} in the table and {stored['state']} in its file, and not {deserved}"
        failures = sum(rank.how == "badly" for ranks in jobs.get(row["job"], {}).values() for rank in ranks.values())
        if deserved == "failed" and failures < 2:
            yield f"{row['job']} did not get its retry"
    for line in (run.dir / "log.txt").read_text().splitlines():  # as a resume would hide it from the table
        if re.match(r"\S+ \S+  \S+(?<!,) failed\b", line) and "hopeless" not in line:
            yield line


def replaced_attempts(run, jobs, hits):
    """Each that has a successor and did not fail: its job, its number, and the hits that may have cost it."""
    for name, attempts in jobs.items():
        for number in range(1, max(attempts)):
            ranks = attempts.get(number, {})
            if any(rank.how == "badly" for rank in ranks.values()):
                continue
            since = max((_began(each) for n, each in attempts.items() if n <= number), default=0) - LEASE_S
            until = min(_began(each) for n, each in attempts.items() if n > number)
            if is_whole(ranks) and not any(rank.how for rank in ranks.values()):  # a later fault did not stop it
                until = min(until, max(rank.times[-1] for rank in ranks.values()) + LEASE_S / 2)
            # An attempt that was hit before all its ranks had started does not say where it was.
            workers = tuple(rank.worker + "$" for rank in ranks.values()) if is_whole(ranks) else ("worker",)
            targets = ("$", f"{run.name}$", f"{run.name}/{name}$", *workers)
            near = [hit for hit in hits if hit.began < until and hit.ended > since]
            yield name, number, [hit for hit in near if f"{hit.target}$".startswith(targets)]


def no_healthy_job_starts_twice(run, jobs, hits):
    """An attempt has a successor only if it failed, or a fault hit it that may rightly cost an attempt."""
    for name, number, excuses in replaced_attempts(run, jobs, hits):
        if not excuses:
            yield f"{name}: attempt {number} was healthy, and another was started"


def only_the_last_attempt_counts(run, jobs, hits):
    for row in run.rows():
        if row["state"] == "succeeded" and run.kind != "record":
            attempts = jobs.get(row["job"], {})
            last = max(attempts, default=0)
            by = next((float(row[column]) for column in row if column.endswith("by") and row[column]), last)
            if not int(row["attempts"]) == by == last:
                yield f"{row['job']}: attempt {last} was the last, and the table has {row['attempts']} and {by:g}"
            elif not (is_whole(attempts.get(last)) and all(rank.how == "well" for rank in attempts[last].values())):
                yield f"{row['job']} succeeded, though not all ranks of attempt {last} did"


def a_replaced_attempt_stops(run, jobs, hits):
    """A host that is silent cannot be told."""

    def could_know(rank, at):
        return not any(hit.target == rank.worker and hit.silent_since < at < hit.ended for hit in silences)

    silences = [hit for hit in hits if hit.silent_since]
    for name, attempts in jobs.items():
        for old, new in combinations(sorted(attempts), 2):
            taken_over = _began(attempts[new])
            # Lines are counted, since time spent frozen does no harm. A stubborn job has two processes that write.
            known = ([at for at in rank.times if could_know(rank, at)] for rank in attempts[old].values())
            lines = max(sum(at > taken_over for at in times) for times in known)
            if (seconds := lines * BEAT_S / (2 if "stubborn" in name else 1)) > OVERLAP_S:
                yield f"{name}: attempt {old} ran for {seconds:.1f} s after attempt {new} had started"


def a_stage_waits_for_its_parent(run, jobs, hits):
    rows = {(row["stage"], row.get("x")): row["job"] for row in run.rows()}
    for (stage, x), name in rows.items():
        if stage == "test" and name in jobs:
            parent = jobs[rows["train", x]]
            last = parent[max(parent)].get(0) if parent else None
            if not (last and last.how == "well" and last.times[-1] < min(map(_began, jobs[name].values()))):
                yield f"{name} started before its parent had succeeded"


def a_cancel_sticks(run, jobs, hits):
    for at, claimed in run.cancels:
        resumed = min((each for each in run.resumes if each > at), default=math.inf)
        for name, attempts in jobs.items():
            if any(number > claimed.get(name, 0) and _began(ranks) < resumed for number, ranks in attempts.items()):
                yield f"{name} started after its run was cancelled"


def a_dataset_has_each_frame_once(run, jobs, hits):
    if run.kind == "record":
        folder = run.project / "data"
        keys = {f"{seed}-{n}": {"seed": seed, "index": n} for seed in range(CHUNKS) for n in range(FRAMES)}
        if {path.stem: pickle.loads(path.read_bytes()) for path in (folder / "dumps").iterdir()} != keys:
            yield "its frames are not those of its scene"
        split = [key for side in ("train", "val") for key in pickle.loads((folder / f"{side}_keys.pkl").read_bytes())]
        if not sorted(split) == sorted((folder / "keys_recorded.txt").read_text().split()) == sorted(keys):
            yield "its lists do not have each key once"


def no_card_has_two_jobs(histories):
    """Whoever's they are, and also if a host's worker was replaced between them."""
    spans = defaultdict(list)
    for history in histories:
        for job, attempts in history.jobs.items():
            for number, ranks in attempts.items():
                for rank in ranks.values():
                    host, what = rank.worker.partition(".")[0], f"{history.owner}'s {job} attempt {number}"
                    for card in rank.cards:
                        spans[host, card].append((rank.times[0], rank.times[-1], what))
    for (host, card), found in spans.items():
        for first, second in combinations(sorted(found), 2):
            if second[0] < first[1] and first[2] != second[2]:
                yield f"{first[2]} and {second[2]} were on {card} of {host} at once"


_OF_A_RUN = (
    every_job_ends_as_it_deserves,
    no_healthy_job_starts_twice,
    only_the_last_attempt_counts,
    a_replaced_attempt_stops,
    a_stage_waits_for_its_parent,
    a_cancel_sticks,
    a_dataset_has_each_frame_once,
)


def violations(history, runs, hits, more=()):
    yield from history.doubles
    for run in runs:
        jobs = history.of(run)
        for check in (*_OF_A_RUN, *more):
            try:
                yield from (f"{run.name}: {violation}" for violation in check(run, jobs, hits))
            except (OSError, ValueError) as error:
                yield f"{run.name}: a file is missing or not whole: {error}"
