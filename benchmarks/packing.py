"""`per_gpu: auto` beside each fixed number, for small trainings on one GPU. Without a GPU, only on a model of one."""

import argparse
import shutil
import subprocess
import sys
from dataclasses import replace
from statistics import median

from benchmarks import card_model
from benchmarks.card_model import CNN, FIXED, HOST_BOUND, SATURATING
from benchmarks.harness import Project, met, print_machine, print_table, say, spread
from labq.model.spec import AUTO

TIMES_ALONE, SHARE_OF_BEST = 4, 0.9  # the targets
MODELLED = {
    **{f"the CNN, shown as {busy:.0%} busy": replace(CNN, shown_busy=busy) for busy in (0.2, 0.4, 0.6, 0.8, 0.9)},
    "a job that saturates the card": SATURATING,
    "a job that keeps 4 of the 16 cores busy": HOST_BOUND,
}


def has_gpu():
    probe = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    return bool(shutil.which("nvidia-smi")) and not subprocess.run(probe, capture_output=True).returncode


def on_the_model(options):
    rows = []
    for name, training in MODELLED.items():
        seconds = {
            per_gpu: median(card_model.sweep(training, options.jobs, per_gpu, seed=n).seconds for n in range(3))
            for per_gpu in (AUTO, *FIXED)
        }
        best = min(FIXED, key=seconds.get)
        rows.append([name, f"{seconds[1] / seconds[AUTO]:.1f} x", f"{seconds[best] / seconds[AUTO]:.0%} of {best}"])
    print_table([f"{options.jobs} jobs on a model of a card", "times one at a time", "of the best fixed number"], rows)


def on_the_card(options):
    """The settings take turns on one cluster, after a run that has taught it the script's imports."""

    def sweep(jobs, per_gpu):
        resources = {"gpus": 1, "per_gpu": per_gpu}
        return project.grid(command="python cnn.py {n}", grid={"n": list(range(jobs))}, resources=resources).seconds

    seconds = {per_gpu: [] for per_gpu in ("auto", *options.fixed)}
    with Project(CUDA_VISIBLE_DEVICES=options.card) as project:
        sweep(2, 1)
        for repeat in range(options.repeats):
            for per_gpu, values in seconds.items():
                if per_gpu != 1 or not repeat:  # it takes as long as all the others together
                    values.append(sweep(options.jobs, per_gpu))
                    say(f"  {per_gpu}: {values[-1]:.1f} s")
    print_table(["`per_gpu`", f"{options.jobs} small trainings"], [[n, spread(it, "s")] for n, it in seconds.items()])
    speeds = {per_gpu: median(values) / median(seconds["auto"]) for per_gpu, values in seconds.items()}
    best = min(options.fixed, key=speeds.get)
    print_table(
        ["target", "measured", ""],
        [
            [f"{TIMES_ALONE} x one at a time", f"{speeds[1]:.2f} x", met(speeds[1] >= TIMES_ALONE)],
            [f"{SHARE_OF_BEST:.0%} of the best, {best}", f"{speeds[best]:.0%}", met(speeds[best] >= SHARE_OF_BEST)],
        ],
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks packing", description=__doc__)
    parser.add_argument("--jobs", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--fixed", type=int, nargs="+", default=FIXED, help="the numbers to compare with, beside 1")
    parser.add_argument("--card", default="0", help="its index")
    options = parser.parse_args()
    options.fixed = sorted({1, *options.fixed})
    print_machine()
    on_the_model(options)
    if has_gpu():
        on_the_card(options)
    else:
        print("There is no GPU here, so nothing was measured on one.")


if __name__ == "__main__":
    main()
