"""What noting a job's reads costs a short training, and how long it takes to compare the code of many jobs."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from labq.model.code import Listing, Reads, store_listing, store_reads
from labq.model.outcome import Outcome
from results.code import RunCode, differences
from results.rundir import RunDir, RunInfo
from workers.runner.startup import _labq_reads

# A hook cannot be removed, so each round is a pair of forks, as in a warm start. They take turns at going first.
TRAIN = """
import gc, os, sys, time, torch, _labq_reads
from torch import nn
def train(steps):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters())
    inputs, labels = torch.randn(256, 64), torch.randint(10, (256,))
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
torch.optim.Adam([torch.zeros(1)])
of_parent = _labq_reads.so_far()
gc.freeze()
for number in range(int(sys.argv[1])):
    for is_noted in (True, False)[:: 1 if number % 2 else -1]:
        if not os.fork():
            began = time.process_time()
            if is_noted:
                _labq_reads.install(of_parent)
            ready = time.process_time()
            train(200)
            print(int(is_noted), time.process_time() - began, ready - began, flush=True)
            os._exit(0)
        os.wait()
"""
COLD = "import _labq_reads; {}; import torch; torch.optim.Adam([torch.zeros(1)]); print(time.process_time())"
ROUNDS, COLD_ROUNDS, JOBS, FILES = 60, 25, 1000, 1000


def noting(root):
    (src := root / "src").mkdir()
    (root / f"context{_labq_reads.SUFFIX}").touch()
    env = {"LABQ_CONTEXT": str(root / "context"), "LABQ_FROZEN": str(src), "OMP_NUM_THREADS": "1"}

    def output(program):
        program = f"import sys, time; sys.path.append({_labq_reads.STARTUP!r})\n{program}"
        return subprocess.check_output([sys.executable, "-c", program, str(ROUNDS)], cwd=src, env=os.environ | env)

    rows = [list(map(float, line.split())) for line in output(TRAIN).splitlines()]
    plain, noted = ([row[1] for row in rows if row[0] == flag] for flag in (0, 1))
    ratio = median(ours / theirs for ours, theirs in zip(noted, plain, strict=True))
    start_ms = 1000 * median(row[2] for row in rows if row[0])
    print(f"With notes, a training of {median(plain):.2f} s takes {ratio:.3f} of the processor time without them")
    print(f"Of that, {start_ms:.1f} ms are spent as the job starts")
    cold = [[float(output(COLD.format(it))) for it in ("pass", "_labq_reads.install()")] for _ in range(COLD_ROUNDS)]
    plain_s, ratio = median(theirs for theirs, _ in cold), median(ours / theirs for theirs, ours in cold)
    print(f"A cold import of torch, {plain_s:.2f} s, takes {ratio:.3f} of that with notes")


def comparing(root):
    """Ten kinds of job, and an edit to a file that none of them opened."""
    runs = [RunDir.create(root / "runs", name) for name in ("old", "new")]
    for run in runs:
        run.write_info(RunInfo(run.path.name, "bench", source_digest=run.path.name, dir=str(run.path)))
        files = {f"pkg/{n}.py": "same" for n in range(FILES)} | {"plot.py": run.path.name}
        store_listing(run, run.path.name, Listing(files))
    kinds = [store_reads(runs[0], Reads(opened=frozenset({f"pkg/{n}.py"}))) for n in range(10)]
    outcomes = [Outcome(source=runs[0].path.name, reads=kinds[n % 10]) for n in range(JOBS)]
    began = time.perf_counter()
    old, waiting = RunCode(runs[0]), RunCode(runs[1]).of(Outcome())
    same = sum(not differences([old.of(outcome), waiting]) for outcome in outcomes)
    print(f"{same:,} of {JOBS:,} jobs found to have the same code in {1000 * (time.perf_counter() - began):.0f} ms")


def main():
    with tempfile.TemporaryDirectory() as root:
        noting(Path(root))
        comparing(Path(root))


if __name__ == "__main__":
    main()
