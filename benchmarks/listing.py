"""The time and CPU time of `labq runs` for 1,000 runs in 20 projects, beside `labq --version`."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec import structs

from results.rundir import RunDir, new_id

PROJECTS, RUNS_EACH, REPEATS = 20, 50, 5
CONFIG = (
    "command: echo acc {lr} {seed}\ngrid: {lr: [1e-3, 1e-2]}\nseeds: [1, 2]\nmetrics: {acc: 'acc {}'}\nmaximize: acc"
)


def clocks():
    return time.perf_counter(), os.times().children_user + os.times().children_system


def main():
    with tempfile.TemporaryDirectory() as folder:
        top = Path(folder).resolve()
        env = {name: value for name, value in os.environ.items() if "BROKER" not in name}
        env["LABQ_HOME"] = str(top / "home")

        def labq(*arguments, cwd=top):
            began, argv = clocks(), [Path(sys.executable).with_name("labq"), *arguments]
            done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, check=True)
            return [now - then for now, then in zip(clocks(), began, strict=True)], done.stdout

        (first := top / "first").mkdir()
        (first / "sweep.yaml").write_text(CONFIG)
        try:
            labq("grid", "sweep.yaml", cwd=first)
        finally:
            labq("down")
        for number in range(PROJECTS * RUNS_EACH):
            run = RunDir(top / f"project{number % PROJECTS}" / "runs" / f"{number:05d}-sweep")
            shutil.copytree(first / "runs" / "00000-sweep", run.path, symlinks=True)
            info = structs.replace(run.read_info(), id=new_id(), dir=str(run.path), source=str(run.path.parents[1]))
            run.write_info(info)
        shutil.rmtree(first)
        print(f"{'runs --scan --refresh':22} {labq('runs', '--scan', top, '--refresh')[0][0]:.2f} s")
        assert len(labq("runs")[1].splitlines()) == 1 + PROJECTS * RUNS_EACH
        cases = ["--version", "runs", "runs --json", "runs lr=0.001"]
        rounds = [[labq(*case.split())[0] for case in cases] for _ in range(REPEATS)]
        medians = [list(map(statistics.median, zip(*each, strict=True))) for each in zip(*rounds, strict=True)]
        for case, (seconds, cpu_s) in zip(cases, medians, strict=True):
            print(f"{case:22} {seconds:.2f} s, {cpu_s:.2f} s of CPU, {cpu_s / medians[0][1]:.1f} x --version")


if __name__ == "__main__":
    main()
