"""How near a sweep of uneven jobs comes to the best possible schedule. The jobs sleep, so the machine may be busy."""

import argparse
from functools import cache
from statistics import median

from benchmarks.harness import Project, met, print_machine, print_table, spread

SIZES, SEEDS, SLOTS = (1, 2, 4, 8, 16), (1, 2, 3), 4
LENGTHS = tuple(size for size in SIZES for _ in SEEDS)  # in the config's order
TARGET = 1.1


@cache
def best_span(lengths, loads=(0,) * SLOTS):
    """Of all ways to share the jobs among the slots."""
    if not lengths:
        return max(loads)
    options = {tuple(sorted((*loads[:n], load + lengths[0], *loads[n + 1 :]))) for n, load in enumerate(loads)}
    return min(best_span(lengths[1:], option) for option in options)


def span_in_turn(lengths):
    loads = [0] * SLOTS
    for length in lengths:
        loads[loads.index(min(loads))] += length
    return max(loads)


def span_s(project, unit_s):
    """From the first job's start to the last one's end."""
    log = project.root / "naps"
    log.write_text("")
    grid = {"seconds": [size * unit_s for size in SIZES]}
    project.grid(command=f"python nap.py {log} {{seconds}} {{seed}}", grid=grid, seeds=SEEDS)
    times = list(map(float, log.read_text().split()))
    assert len(times) == 2 * len(LENGTHS)
    return max(times) - min(times)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks order", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--unit-s", type=float, default=0.5, help="the length of the shortest job")
    options = parser.parse_args()
    print_machine()
    best, first, second = best_span(LENGTHS), [], []
    for _ in range(options.repeats):
        with Project(LABQ_SLOTS=str(SLOTS)) as project:
            for ratios in (first, second):
                ratios.append(span_s(project, options.unit_s) / (best * options.unit_s))
    print_table(
        [f"{len(LENGTHS)} sleeps on {SLOTS} slots", f"over the best schedule's {best * options.unit_s:g} s", "target"],
        [
            ["in the config's order, worked out with no overhead", f"{span_in_turn(LENGTHS) / best:.2f} x", ""],
            ["the first run", spread(first, "x"), ""],
            ["the second run", spread(second, "x"), f"{TARGET} x: {met(median(second) <= TARGET)}"],
        ],
    )


if __name__ == "__main__":
    main()
