"""What sharing between people costs Redis for each job, as a ratio to one person's single run."""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from subprocess import DEVNULL, Popen

from benchmarks.harness import print_machine, print_table, wait_until
from benchmarks.simulated import SimulatedWorker
from broker.ledger import Ledger
from broker.records import RunEntry
from labq.model.outcome import Outcome
from labq.model.spec import Job, Plan, Stage

WORKERS = 4
STARTS = 500


def cpu_s(ledger):
    used = ledger.redis.info("cpu")
    return used["used_cpu_user"] + used["used_cpu_sys"]


def microseconds_a_job(url, people, runs, jobs):
    ledger = Ledger(url)
    ledger.redis.flushall()
    plan = Plan("p", "/src", "python", {"main": Stage()})
    for number in range(runs):
        ledger.open(RunEntry(run := f"r{number}", f"person{number % people}", Path(f"/runs/{number}-p"), plan))
        ledger.put_jobs(run, ((Job(f"j{n}", f"{n}"), Outcome()) for n in range(jobs // runs)))
        ledger.seal(run)
    before_s = cpu_s(ledger)
    with ExitStack() as stack:
        workers = [stack.enter_context(SimulatedWorker(url, number, job_s=0.004)) for number in range(WORKERS)]
        while sum(len(worker.starts) for worker in workers) < STARTS:
            time.sleep(0.05)
    return 1e6 * (cpu_s(ledger) - before_s) / sum(len(each.starts) for each in workers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000, help="in all runs together")
    jobs = parser.parse_args().jobs
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "redis.sock")
        with Popen(["redis-server", "--port", "0", "--unixsocket", socket, "--save", ""], stdout=DEVNULL) as server:
            try:
                wait_until(socket.exists)
                cases = [(1, 1), (1, 100), (2, 11), (12, 100)]
                costs = {case: microseconds_a_job(f"redis+socket://{socket}", *case, jobs) for case in cases}
            finally:
                server.terminate()
    rows = [[*map(str, case), f"{cost:.0f}", f"{cost / costs[1, 1]:.2f}"] for case, cost in costs.items()]
    print_table(["people", "runs", "µs of CPU a job", "ratio"], rows)


if __name__ == "__main__":
    main()
