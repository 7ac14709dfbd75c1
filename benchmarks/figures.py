"""`labq plot` on 300 jobs of 100,000 steps, whose series are stored, beside a plain NumPy and Matplotlib script."""

import os
import subprocess
import sys
import tempfile
import time
from array import array
from pathlib import Path

import numpy as np

from benchmarks.harness import met, print_machine, print_table
from labq.model.outcome import Outcome
from labq.model.spec import Job, Metric, Plan, Stage
from labq.model.states import State
from labq.model.values import Value
from labq.reading.reports import Reports
from labq.reading.sources import source_id
from labq.reading.stored import Stored, write_stored
from results.rundir import RunDir, RunInfo

METHODS, DATASETS, SEEDS, STEPS = 10, 3, 10, 100_000
TARGET_S, TARGET_MB = 5, 500
LABQ = [sys.executable, "-c", "from producers.cli import main; main()"]
PEER = f"""
import matplotlib.pyplot as plt, numpy as np
figure, panels = plt.subplots(1, {DATASETS})
for line in range({METHODS * DATASETS}):
    seeds = np.stack([np.load(f"{{line * {SEEDS} + seed}}.npy") for seed in range({SEEDS})])
    mean, std, panel = seeds.mean(0), seeds.std(0, ddof=1), panels[line % {DATASETS}]
    panel.plot(mean)
    panel.fill_between(np.arange(len(mean)), mean - std, mean + std, alpha=0.2)
figure.savefig("peer.pdf")
"""


def make_run(root, *, own_steps):
    """With `own_steps`, no two seeds log at the same steps, as with episodes."""
    run, dice, metric, jobs = RunDir.create(root, "curves"), np.random.default_rng(0), Metric("loss"), []
    run.write_info(RunInfo("r", "bench"))
    for number in range(METHODS * DATASETS * SEEDS):
        (method, dataset), name = divmod(number // SEEDS, DATASETS), f"job{number}"
        point = {"method": Value.of(f"method{method}")}
        jobs.append(Job(name, name, point=point, dataset=Value.of(f"data{dataset}"), seed=Value.of(number % SEEDS)))
        steps = np.cumsum(dice.integers(1, 200, STEPS) if own_steps else np.ones(STEPS), dtype=float)
        values = np.exp(-np.arange(STEPS) / (5000 * (method + 1))) + dice.normal(0, 0.02, STEPS)
        attempt = run.job(name).attempt(1)
        attempt.path.mkdir(parents=True)
        reports = Reports(array("d", values.tobytes()), array("d", steps.tobytes()), count=STEPS)
        write_stored(attempt, Stored({source_id(metric): reports}, ["loss"]))
        run.job(name).accept(Outcome(State.SUCCEEDED, 1, {"loss": float(values[-1])}))
        if not own_steps:
            np.save(root / f"{number}.npy", values)
    run.write_plan(Plan("curves", ".", "python", {"main": Stage(metrics=[metric])}), jobs)
    run.finished.touch()
    return run.path


def measure(root, *argv):
    """Seconds, CPU seconds and peak megabytes."""
    began, env = time.monotonic(), os.environ | {"LABQ_HOME": str(root / "home"), "MPLBACKEND": "agg"}
    with subprocess.Popen(argv, cwd=root, env=env, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{argv} failed.")
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main():
    print_machine()
    results = {}
    for name, own_steps in (("labq plot", False), ("labq plot, each seed at its own steps", True)):
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            root = Path(folder)
            results[name] = measure(root, *LABQ, "plot", make_run(root, own_steps=own_steps), "-m", "loss")
            if not own_steps:
                peer = measure(root, sys.executable, "-c", PEER)
    rows = [
        [name, f"{s:.1f}", f"{cpu:.1f}", f"{mb:.0f}", f"{s / peer[0]:.2f}", met(s <= TARGET_S and mb <= TARGET_MB)]
        for name, (s, cpu, mb) in results.items()
    ]
    rows.append(["NumPy and Matplotlib", f"{peer[0]:.1f}", f"{peer[1]:.1f}", f"{peer[2]:.0f}", "1", ""])
    print_table(["", "s", "CPU s", "peak MB", "time to the peer's", f"{TARGET_S} s and {TARGET_MB} MB"], rows)


if __name__ == "__main__":
    main()
