"""How long a user waits: for a one-job run, for a freed slot and for `labq status`; and an idle worker's memory."""

import argparse
import statistics
from itertools import pairwise

from benchmarks.harness import Project, megabytes, met, print_machine, print_table, spread

ONE_JOB = ("labq", "run", "--", "python", "empty.py")


def from_nothing():
    with Project() as project:
        return project.run(*ONE_JOB).seconds


def refills_ms(project, jobs):
    """On one slot, each job prints the time and exits. So a gap also holds one job's exit and the next one's start."""
    project.grid(command="sh -c 'date +%s.%N' {n}", grid={"n": list(range(jobs))}, metrics={"at": {"regex": "(.+)"}})
    times = sorted(float(row["at"]) for row in project.results())
    return [(later - earlier) * 1e3 for earlier, later in pairwise(times)]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks latency", description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--jobs", type=int, default=100, help="in the sweep whose gaps are measured")
    options = parser.parse_args()
    repeats = range(options.repeats)
    print_machine()
    rows = [("a one-job run, from nothing", [from_nothing() for _ in repeats], "s", 4)]
    with Project(LABQ_SLOTS="1") as project:
        project.stand()
        rows.append(("the same, on a standing cluster", [project.run(*ONE_JOB).seconds for _ in repeats], "s", 1.5))
        rows.append(("from one job to the next on a slot", refills_ms(project, options.jobs), "ms", 50))
        for what, run in {"labq status": [], f"labq status RUN, of {options.jobs} jobs": [project.last_run()]}.items():
            rows.append((f"`{what}`", [project.run("labq", "status", *run).seconds for _ in repeats], "s", 0.5))
        rows.append(("an idle worker's resident memory, after all that", [megabytes(project.worker)], "MB", 100))
        has_torch = any("libtorch" in mapped.path for mapped in project.worker.memory_maps())
    print_table(
        ["what", "median (range)", "target", ""],
        [
            [what, spread(values, unit, 2 * (unit == "s")), f"{most} {unit}", met(statistics.median(values) <= most)]
            for what, values, unit, most in rows
        ],
    )
    print(f"The worker has {'' if has_torch else 'not '}loaded torch.")


if __name__ == "__main__":
    main()
