"""TPE with pruning beside a full grid, on examples/search/train.py.

The grid's best loss becomes the `target` of each search, over the same bounds. Compute is every epoch that a run's jobs
printed, those of pruned jobs and of points that were under way at the end included.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "search"
GRID = {
    "lr": [1e-4, 1e-3, 1e-2, 1e-1],
    "weight_decay": [1e-4, 1e-2, 1],
    "noise": [0, 0.25, 0.5],
    "act": ["relu", "tanh"],
}
PRUNE = {"method": "asha", "min_step": 2, "factor": 3}


class Bench:
    """A local cluster of its own."""

    def __init__(self, root, options):
        self._root, self._options = root, options
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(("LABQ_", "CELERY_"))}
        self._env |= {"LABQ_HOME": str(root / "home"), "LABQ_SLOTS": str(options.slots), "CUDA_VISIBLE_DEVICES": ""}
        self._env |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

    def labq(self, *arguments):
        argv = [Path(sys.executable).with_name("labq"), *arguments]
        done = subprocess.run(argv, cwd=self._root, env=self._env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def run(self, name, **keys):
        config = {
            "source": str(EXAMPLE),
            "command": "python train.py {args}",
            "params": {"epochs": self._options.epochs, "samples": self._options.samples},
            "metrics": {"val_loss": "val_loss: {}"},
            "minimize": "val_loss",
        }
        (self._root / f"{name}.yaml").write_text(yaml.safe_dump(config | keys))
        self.labq("grid", f"{name}.yaml")
        (run,) = (self._root / "runs").glob(f"*-{name}")
        return Measured(run, self._options.slots)


class Measured:
    def __init__(self, run, slots):
        results = [json.loads(path.read_bytes()) for path in run.glob("jobs/*/result.json")]
        spans = [(each["started"], each["started"] + each["seconds"]) for each in results if each["started"]]
        losses = (each["metrics"]["val_loss"] for each in results if each["state"] == "succeeded")
        self.best = min(loss for loss in losses if not math.isnan(loss))
        self.points = len(spans)
        self.epochs = sum(log.read_text().count("val_loss:") for log in run.glob("jobs/*/attempts/*/log.txt"))
        self.job_s = sum(end - start for start, end in spans)
        # Up to the last start: after it there is nothing to give a free slot.
        first, last = min(spans)[0], max(spans)[0]
        self.busy = sum(min(end, last) - start for start, end in spans) / (slots * (last - first))


def main(argv=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=5, help="search seeds, from 0")
    parser.add_argument("--points", type=int, default=96, help="the most in one search")
    parser.add_argument("--epochs", type=int, default=27)
    parser.add_argument("--samples", type=int, default=12_800, help="in an epoch")
    parser.add_argument("--slots", type=int, default=4)
    options = parser.parse_args(argv)
    space = yaml.safe_load((EXAMPLE / "search.yaml").read_text())["search"]["space"]
    for bounds in (bounds for entry in space.values() if isinstance(entry, dict) for bounds in entry.values()):
        bounds[:] = map(float, bounds)  # YAML 1.1 takes 1e-4 for text
    with tempfile.TemporaryDirectory() as root:
        bench, shares = Bench(Path(root), options), []
        try:
            grid = bench.run("grid", grid=GRID)
            print(f"grid: {grid.points} points, {grid.epochs} epochs, best {grid.best}, slots {grid.busy:.0%} busy")
            for seed in range(options.searches):
                keys = {"points": options.points, "seed": seed, "space": space, "prune": PRUNE, "target": grid.best}
                found = bench.run(f"tpe{seed}", search={"method": "tpe", **keys})
                shares.append(found.epochs / grid.epochs if found.best <= grid.best else math.inf)
                print(
                    f"search seed {seed}: {found.points} points, best {found.best}"
                    f"{'' if found.best <= grid.best else ' (short of the grid)'}, "
                    f"{found.epochs / grid.epochs:.0%} of the grid's epochs, {found.job_s / grid.job_s:.0%} of its "
                    f"job time, slots {found.busy:.0%} busy",
                    flush=True,
                )
        finally:
            bench.labq("down")
    print(f"median share of the grid's epochs to reach its best: {statistics.median(shares):.0%}")


if __name__ == "__main__":
    main(sys.argv[1:])
