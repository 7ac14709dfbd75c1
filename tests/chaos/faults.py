"""The faults. Each does its harm, mends it after a while, and returns whether it found a victim."""

import math
import random
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.chaos.cluster import LEASE_S, PATIENCE_S, Hit
from tests.chaos.link import MODES
from tests.lab import is_alive
from tests.waiting import wait_until

_LOOK_S = 2.0  # for a victim
_SUCCESSOR_S = 7.0  # with a lease, longer than a socket's timeout
_AHEAD = 12  # faults that may wait for their victims to be free
_SETTLE_S = 1.0  # for every daemon to be heard again, so that two harmless faults do not add up to a lease


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def look_for(find, seconds=_LOOK_S):
    with suppress(AssertionError):
        return wait_until(find, timeout=seconds)


class Fault:
    """One fault's surroundings: its own random numbers, and the worker that it is to hit if it hits one."""

    def __init__(self, cluster, users, node, seed):
        self.cluster, self.users, self.node, self.rng = cluster, users, node, random.Random(seed)

    def moment(self):
        return self.rng.uniform(0.1, LEASE_S / 4)

    def any_time(self):
        return self.rng.choice([self.moment(), self.moment(), self.rng.uniform(LEASE_S, 2 * LEASE_S)])

    def outlast_lease(self, lease_s=LEASE_S):
        """Return at the worst moment: when another attempt at one of the worker's jobs has just begun."""
        successors = [self.cluster.job_dir(job) / f"attempts/{attempt + 1}" for _, job, attempt in self.runners()]
        time.sleep(lease_s)
        with suppress(AssertionError):
            wait_until(lambda: any(map(Path.exists, successors)), timeout=_SUCCESSOR_S if successors else 1)

    @contextmanager
    def hitting(self, target):
        self.cluster.hits.append(hit := Hit(target, time.time(), math.inf))
        yield
        hit.ended = time.time()

    def pass_time(self, seconds):
        if seconds:
            time.sleep(seconds)
        else:
            self.outlast_lease()

    def freeze(self, processes, seconds=None):
        send(processes, signal.SIGSTOP)
        self.pass_time(seconds)
        send(processes, signal.SIGCONT)
        return True

    def replace_worker(self):
        wait_until(lambda: self.node.process.poll() is not None, f"{self.node.name} to exit", PATIENCE_S)
        self.node.launch()
        self.node.wait_joined()
        return True

    def runners(self):
        """The runner, the job and the attempt, for each of the worker's jobs."""
        found = []
        for start in self.cluster.latest_starts():
            with suppress(psutil.Error):
                if start["worker"] == self.node.name and self.node.owns(runner := psutil.Process(start["runner"])):
                    found.append((runner, start["job"], start["attempt"]))
        return found

    def find_runner(self):
        return (look_for(self.runners) or [(None, None, None)])[0][:2]

    def find_run(self, suits=lambda run: True):
        runs = look_for(lambda: [run for run in self.users.live() if suits(run)])
        return runs and self.rng.choice(runs)

    # Workers

    def kill_worker(self):
        with self.hitting(self.node.name):
            self.node.process.kill()
        return self.replace_worker()

    def kill_host(self):
        with self.hitting(self.node.name):
            send(self.node.freeze_all(), signal.SIGKILL)
        return self.replace_worker()

    def shut_down_host(self):
        with self.hitting(self.node.name):
            processes = self.node.freeze_all()
            send(processes, signal.SIGTERM)
            send(processes, signal.SIGCONT)
        return self.replace_worker()

    def drain_worker(self):
        self.node.process.terminate()
        return self.replace_worker()

    def requeue_worker(self):
        with self.hitting(self.node.name):
            self.node.process.send_signal(signal.SIGQUIT)
            return self.replace_worker()

    def freeze_worker(self):
        with self.hitting(self.node.name):
            return self.freeze([self.node.process])

    def freeze_host(self):
        with self.hitting(self.node.name):
            return self.freeze(self.node.freeze_all())

    def freeze_worker_briefly(self):
        return self.freeze([self.node.process], self.moment())

    def partition(self):
        with self.hitting(self.node.name):
            return self._cut()

    def partition_briefly(self):
        return self._cut(self.moment())

    def _cut(self, seconds=None):
        self.node.link.mode = self.rng.choice(MODES)
        self.pass_time(seconds)
        self.node.link.mode = None
        return True

    # Runners

    def kill_runner(self):
        runner, job = self.find_runner()
        if runner:
            with self.hitting(job), suppress(psutil.NoSuchProcess):
                runner.kill()
                time.sleep(_SETTLE_S)  # if its worker died too, nobody would be left to end a detached grandchild
                return True

    def freeze_runner(self):
        runner, _ = self.find_runner()
        return runner and self.freeze([runner], self.moment())

    def kill_warm_parent(self):
        """Runners are forked from it, and do not need it afterwards."""
        runner, _ = self.find_runner()
        with suppress(psutil.Error):
            if runner and (parent := runner.parent()).ppid() == self.node.process.pid and self.node.owns(parent):
                parent.kill()
                return True

    # Consumers

    def kill_consumer(self):
        send(self.cluster.consumers(), signal.SIGKILL)
        self.cluster.consumer.wait()
        time.sleep(self.any_time())
        self.cluster.keep_consumer()
        return True

    def freeze_consumer(self):
        return (found := self.cluster.consumers()) and self.freeze([self.rng.choice(found)], self.any_time())

    # Producers

    def kill_producer(self):
        if run := self.find_run(lambda run: run.is_accepted and is_alive(run.producer.pid)):
            run.producer.kill()
        return run

    def kill_producer_while_submitting(self):
        run = self.users.submit(self.rng.choice(["stages", "record"]))
        while not run.is_accepted and run.producer.poll() is None:
            time.sleep(0.0005)
        time.sleep(self.rng.uniform(0, 0.01))
        run.producer.kill()
        self.users.adopt(run)
        return True

    def freeze_producer(self):
        if run := self.find_run(lambda run: is_alive(run.producer.pid)):
            run.needs_resume = True
            return self.freeze([run.producer], self.any_time())

    def cancel_run(self):
        if not (run := self.find_run(lambda run: run.is_accepted and self._is_live(run))):
            return False
        with run.lock, self.hitting(run.name):
            run.needs_resume = True
            command = self.cluster.spawn("labq", "cancel", run.dir)
            if is_cancelled := command.wait(PATIENCE_S) == 0 and "Cancelled" in command.log.read_text():
                outcomes = self.cluster.patiently(lambda ledger: ledger.changes(run.id, 0))[1]
                run.cancels.append((time.time(), {name: outcome.attempts for name, outcome in outcomes.items()}))
        return is_cancelled

    def resume_twice(self):
        if not (run := self.find_run(lambda run: run.is_accepted and self._is_live(run))):
            return False
        with run.lock:
            for command in [] if run.is_over else [run.resume("--detach") for _ in range(2)]:
                command.wait(PATIENCE_S)
                run.note_exit(command)
            return not run.is_over

    def _is_live(self, run):
        progress = self.cluster.patiently(lambda ledger: ledger.progress(run.id))
        return progress and progress.phase == "live" and not progress.done

    # Redis

    def kill_redis(self):
        self.cluster.redis.kill()
        self.cluster.redis.wait()
        time.sleep(self.any_time())
        return self.cluster.start_redis()

    def freeze_redis(self):
        return self.freeze([self.cluster.redis], self.any_time())


# What each fault needs to itself. Worker 0 is never replaced, so that whatever a worker leaks adds up there.
_NEEDS = {
    ("mortal worker",): "kill_worker kill_host shut_down_host drain_worker requeue_worker",
    ("worker",): "freeze_worker freeze_host partition kill_runner freeze_runner kill_warm_parent",
    ("worker", "redis"): "freeze_worker_briefly partition_briefly",
    ("consumer",): "kill_consumer freeze_consumer",
    ("producer",): "kill_producer kill_producer_while_submitting freeze_producer cancel_run resume_twice",
    ("redis",): "kill_redis freeze_redis",
}


def deck_of(needs):
    return {kind: each for each, kinds in needs.items() for kind in kinds.split()}


KINDS = deck_of(_NEEDS)


def inflict(cluster, users, make_fault, needs_of, seed, count, only=()):
    """Deal faults from a shuffled deck until `count` have found a victim. Returns them by kind.

    They overlap, unless `only` names the kinds to use.
    """
    kinds = list(only or needs_of)
    rng, deck, landed, running, threads = random.Random(seed), [], [], {}, []
    waiting, dealt = threading.Semaphore(_AHEAD), Counter()

    def strike(kind, fault, earlier):
        for thread in earlier:
            thread.join()
        waiting.release()
        if cluster.violations:
            return
        if fault.node:
            fault.node.check()
            fault.find_runner()  # a busy worker has more to lose
        began = time.time()
        if getattr(fault, kind)():
            landed.append(kind)
            with open(cluster.root / "faults.txt", "a") as log:
                print(f"{began:.2f} {time.time():.2f} {kind} {fault.node.number if fault.node else ''}", file=log)
        if "redis" in needs_of[kind]:
            time.sleep(_SETTLE_S)

    while len(landed) < count and not cluster.violations:
        if len(landed) + sum(map(threading.Thread.is_alive, threads)) >= count:
            time.sleep(0.05)
            continue
        deck = deck or rng.sample(kinds, len(kinds))
        needs = needs_of[kind := deck.pop()]
        able = cluster.nodes[needs[0] == "mortal worker" :] if "worker" in needs[0] else [None]
        dealt[node := min(able, key=lambda node: dealt[node] + 2 * rng.random())] += 1  # so that none has a long queue
        needs = [node if "worker" in need else need for need in needs]
        earlier = [running[need] for need in (running if only else running.keys() & needs)]
        waiting.acquire()
        threads.append(cluster.thread(strike, kind, make_fault(cluster, users, node, rng.random()), earlier))
        running |= dict.fromkeys(needs, threads[-1])
        time.sleep(rng.uniform(0.05, 0.5))
    for thread in threads:
        thread.join()
    return Counter(landed)
