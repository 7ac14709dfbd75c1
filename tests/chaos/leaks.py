"""What a cluster must look like once its work is done."""

import re
from contextlib import suppress

import psutil

from tests.waiting import wait_until

_LASTING_KEYS = re.compile(r"labq:(version|daemons|hosts|consumers|clock|absence|events)|_kombu\.binding.*")
_CRASH = re.compile(r"raised unexpected|Exception in thread|the heartbeat failed|Unrecoverable error|refused a command")
_SPARE = 20  # threads or descriptors that a daemon's pools may keep for later


def usage(process):
    process = psutil.Process(process.pid)
    return {"threads": process.num_threads(), "file descriptors": process.num_fds()}


def leaks(cluster, fresh):
    """`fresh` is the usage of a worker that has just started."""
    yield from in_the_end(lambda: _leftovers(cluster, fresh))
    yield from crashes(cluster.root.glob("**/*.log"), lambda log: "celery" in log.name)


def in_the_end(find):
    """What is still found after the daemons have had time to tidy up."""
    with suppress(AssertionError):
        wait_until(lambda: not any(find()))
    return find()


def crashes(logs, is_a_workers):
    for log in logs:
        text = log.read_text(errors="replace")
        # Celery logs a traceback for each lost connection.
        if found := _CRASH.search(text) or (not is_a_workers(log) and re.search("Traceback", text)):
            yield f"{log} says: {found[0]}"


def _leftovers(cluster, fresh):
    daemons = {each.log.name: each for each in (cluster.consumer, *(node.process for node in cluster.nodes))}
    return leftovers(cluster, fresh, daemons, [cluster.redis], len(cluster.nodes))


def leftovers(cluster, fresh, daemons, others, workers):
    """`daemons` are labq's, by name, and `others` are the further processes that may stay."""
    redis, allowed = cluster.book.redis, {each.pid for each in (*daemons.values(), *others)}
    for process in cluster.processes():
        with suppress(psutil.Error):
            if process.pid not in allowed:
                yield f"a process is left: {' '.join(process.cmdline())}"
    for node in cluster.nodes:
        if not (host := node.host()) or host.bookings or not host.taking:
            yield f"{node.name} is not free: {host}"
    for name, daemon in daemons.items():
        for what, count in usage(daemon).items():
            if count > fresh[what] + _SPARE:
                yield f"{name} has {count} {what}, and a fresh worker {fresh[what]}"
    for key in redis.scan_iter(count=1000):
        if not _LASTING_KEYS.fullmatch(key) and redis.ttl(key) == -1:
            yield f"the key {key} is left"
    if (count := redis.hlen("labq:hosts")) != workers:
        yield f"the ledger knows {count} workers"
