"""What must hold where hosts share no disk. That nothing moves before host_timeout is in the excuses of hub.py."""

import json
from contextlib import suppress

import psutil

from labq.errors import NoBroker
from labq.model.states import State
from tests.chaos.checks import is_whole, replaced_attempts
from tests.chaos.job import MODEL, model
from tests.chaos.leaks import crashes, in_the_end, leftovers


def _faults_of_outputs(folder, attempt):
    """A stale attempt's files would lie beside the last one's, or over them."""
    if (marks := sorted(path.name for path in folder.glob("out/by-*"))) != [f"by-{attempt}"]:
        yield f"{folder.name} succeeded in attempt {attempt}, and has the files of {marks}"
    elif not (file := folder / "out" / MODEL).exists() or file.read_bytes() != model(folder.name, attempt):
        yield f"{folder.name} succeeded, and its {MODEL} is not the whole one of attempt {attempt}"


def watch_successes(cluster):
    """For a thread: a job's outputs must be whole at the moment that it counts, and not only some time later."""
    cursors = {}
    while not cluster.over.wait(0.05):
        with suppress(NoBroker):
            for run in cluster.book.open_runs():
                if run not in cursors and (entry := cluster.book.entry(run)):
                    cursors[run] = entry, 0
                if run in cursors and (entry := cursors[run][0]).plan.kind != "record":
                    _, moved, cursor = cluster.book.changes(run, cursors[run][1])
                    cursors[run] = entry, cursor
                    for name, outcome in moved.items():
                        if outcome.state is State.SUCCEEDED and "by" in outcome.metrics:
                            faults = _faults_of_outputs(entry.dir / "jobs" / name, outcome.attempts)
                            cluster.violations += [f"{entry.owner}, when it counted: {each}" for each in faults]


def outputs_are_the_last_attempts(run, jobs, hits):
    for row in run.rows():
        if row["state"] == "succeeded" and run.kind != "record":
            yield from _faults_of_outputs(run.dir / "jobs" / row["job"], int(row["attempts"]))


def a_stage_gets_its_parents_outputs(run, jobs, hits):
    rows = {(row["stage"], row.get("x")): row for row in run.rows()}
    for (stage, x), row in rows.items():
        for number, ranks in jobs.get(row["job"], {}).items() if stage == "test" else ():
            if ranks[0].input_by != int(rows["train", x]["attempts"]) and (ranks[0].how or ranks[0].input_by == 0):
                yield f"{row['job']}: attempt {number} did not get the whole output of its parent's last attempt"


def a_silent_hosts_work_is_kept(run, jobs, hits):
    """However long a host was silent, no attempt of its own is replaced once it is back. A group is not taken back."""
    for name, number, excuses in replaced_attempts(run, jobs, hits) if run.kind != "spread" else ():
        successor = run.dir / f"jobs/{name}/attempts/{number + 1}/result.json"
        if is_whole(jobs[name].get(number)) and excuses and successor.exists():
            asked_at = json.loads(successor.read_text())["started"]
            if all(hit.silent_since and hit.ended < asked_at for hit in excuses):
                yield f"{name}: attempt {number} was thrown away, though its host was back before the next claim"


def no_transfer_is_left(run, jobs, hits):
    for path in run.dir.rglob("*incoming-*"):
        yield f"{path.relative_to(run.dir)} is left"


WATCHERS = (watch_successes,)
OF_A_RUN = (
    outputs_are_the_last_attempts,
    a_stage_gets_its_parents_outputs,
    a_silent_hosts_work_is_kept,
    no_transfer_is_left,
)


def leaks(cluster, fresh):
    """First with the cluster standing, and then after its hosts were removed and it was taken down."""
    yield from in_the_end(lambda: _while_it_stands(cluster, fresh))
    cluster.over.set()
    cluster.keep_logs()
    cluster.labq("host", "remove", *cluster.names)
    cluster.book.redis.connection_pool.disconnect()  # Redis stays for as long as it has a client
    cluster.labq("down")
    yield from in_the_end(lambda: _afterwards(cluster))
    logs = [*cluster.root.glob("*.log"), *cluster.root.glob("home/*/*.log")]
    yield from crashes(logs, lambda log: log.name.endswith("worker.log"))


def _while_it_stands(cluster, fresh):
    daemons = {node.name: node.process for node in cluster.nodes}
    for words in ("-A workers worker", "-m results", "-m broker.remote.link", "-m broker.keeper"):
        daemons |= {f"the hub's {words}": process for process in cluster.own(words)[:1]}
    # For each host: the connection, and the one command that waits there for its worker.
    once = {"connections": cluster.connections(), "attendants": cluster.running("workers.remote.resident attend")}
    others = [*cluster.own("redis-server"), *_fixtures(cluster), *cluster.running("sshd")]
    others += cluster.running("labq-output-begins")
    for what, found in once.items():
        others += found
        if len(found) > len(cluster.nodes):
            yield f"there are {len(found)} {what}"
    yield from leftovers(cluster, fresh, daemons, others, len(cluster.nodes) + 1)
    for node in cluster.nodes:
        for pattern in ("runs/*", "trash/*", "left/*", "cache/incoming/*"):
            yield from (f"{node.ssh.name} still has {path}" for path in node.ssh.home.glob(f".labq/*/{pattern}"))


def _afterwards(cluster):
    for process in {*cluster.processes()} - {*_fixtures(cluster)}:
        with suppress(psutil.Error):
            yield f"a process outlives `labq down`: {' '.join(process.cmdline())}"
    for node in cluster.nodes:
        for path in (*node.ssh.home.iterdir(), *node.ssh.dir.glob("tmp/*")):
            yield f"{node.ssh.name} was removed, and still has {path.name}"


def _fixtures(cluster):
    return cluster.running("sleep infinity")
