"""The CPU time of a selected table over 10,000 stored jobs, beside pandas on their results.csv."""

import csv
import io
import itertools
import math
import random
import statistics

from benchmarks.harness import Project, met, print_machine, print_table, spread
from labq.model.outcome import Outcome
from labq.model.spec import Goal, Job, Metric, Plan, Stage
from labq.model.states import State
from labq.model.values import Value
from results.outputs import write_tables
from results.rundir import RunDir, RunInfo
from results.view import RunView

TARGET_S, REPEATS = 2, 3
SOURCE = "0" * 64  # a digest; runs merge only if they ran the same code
QUERY = ("--rows", "method", "--select", "val", "-m", "test", "--no-average", "-f", "csv")
PANDAS = """
import sys, pandas
point = ["method", "dataset", "lr", "width"]
jobs = pandas.concat(pandas.read_csv(f"{run}/results.csv") for run in sys.argv[1:])
points = jobs.groupby(point).agg(val=("val", "mean"), mean=("test", "mean"), std=("test", "std"), n=("val", "count"))
points = points[points.n == 4].reset_index()
print(points.loc[points.groupby(point[:2]).val.idxmax()].to_csv())
"""


def store(root, seeds):
    """Five methods, 100 settings and five datasets. One job in a hundred fails."""
    run, dice = RunDir.create(root, "sweep"), random.Random(seeds[0])
    run.write_info(RunInfo(run.path.name, "bench", source_digest=SOURCE))
    jobs = []
    for index, values in enumerate(itertools.product("abcde", range(20), range(5), "vwxyz", seeds)):
        method, lr, width, dataset, seed = map(Value.of, values)
        name, point = f"job{index}", {"method": method, "lr": lr, "width": width}
        jobs.append(Job(name, name, point=point, dataset=dataset, seed=seed))
        metrics = {} if dice.random() < 0.01 else {"val": dice.random(), "test": dice.random()}
        state = State.SUCCEEDED if metrics else State.FAILED
        run.job(name).attempt(1).path.mkdir(parents=True)
        run.job(name).accept(Outcome(state, 1, metrics, host="box", started=1e9 + index, seconds=1.0, source=SOURCE))
    stage = Stage(metrics=[Metric("val"), Metric("test")])
    run.write_plan(Plan("sweep", str(root.parent), "python", {"main": stage}, goal=Goal("val", True)), jobs)
    run.finished.touch()
    (view := RunView(run, None)).refresh()
    write_tables(view)
    return run.path


def means(output):
    return {(row["method"], row["dataset"]): float(row["mean"]) for row in csv.DictReader(io.StringIO(output))}


def main():
    print_machine()
    rows = []
    with Project() as project:
        whole, *halves = (store(project.dir / "runs", seeds) for seeds in ((1, 2, 3, 4), (1, 2), (3, 4)))
        for name, runs in (("one run", [whole]), ("two runs, merged", halves)):
            commands = ("labq", "report", *runs, *QUERY), ("python", "-c", PANDAS, *runs)
            ours, theirs = zip(*([project.run(*argv) for argv in commands] for _ in range(REPEATS)), strict=True)
            found, expected = means(ours[0].output), means(theirs[0].output)
            assert found.keys() == expected.keys() and all(math.isclose(found[key], expected[key]) for key in found)
            own_s, peer_s = ([each.cpu_s for each in side] for side in (ours, theirs))
            middle = statistics.median(own_s)
            ratio = f"{middle / statistics.median(peer_s):.1f} x"
            rows.append((name, spread(own_s, "s"), spread(peer_s, "s"), ratio, met(middle <= TARGET_S)))
    print_table(("10,000 jobs in", "labq report", "pandas", "ratio", f"{TARGET_S} s"), rows)


if __name__ == "__main__":
    main()
