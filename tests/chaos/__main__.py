"""Run experiments while killing, freezing and partitioning things, then check that nothing was lost or leaked."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.storm import SETTINGS, storm


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="decides the order, victims and lengths of the faults")
    parser.add_argument("--faults", type=int, default=100, help="how many for each cluster (default: %(default)s)")
    parser.add_argument("--clusters", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="default: all")
    kinds = sorted({kind for setting in SETTINGS.values() for kind in setting.kinds})
    parser.add_argument("--only", nargs="+", choices=kinds, metavar="KIND", help="one at a time, of: %(choices)s")
    parser.add_argument("--keep", action="store_true", help="keep the logs and the runs even if nothing went wrong")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the cluster is taken down
    names = [name for name in options.clusters if set(options.only or ()) <= SETTINGS[name].kinds.keys()]
    if not names:
        parser.error(f"none of these clusters takes all of those faults: {', '.join(options.clusters)}")
    return max([run(name, options) for name in names])


def run(name, options):
    """Says whether there was a violation."""
    root, began = Path(tempfile.mkdtemp(prefix="labq-chaos-")).resolve(), time.monotonic()
    print(f"{name}, seed {options.seed}, in {root}", flush=True)
    report = storm(root, options.seed, options.faults, options.only, SETTINGS[name])
    for kind, count in sorted(report.faults.items()):
        print(f"{count:6}  {kind.replace('_', ' ')}")
    print(
        f"{report.faults.total()} faults in {time.monotonic() - began:.0f} s: {report.runs.total()} runs,",
        f"{report.jobs} jobs, {report.attempts} attempts, {report.stalls} stalls of the machine,",
        f"{len(report.violations)} violations",
    )
    for violation in report.violations:
        print(f"  {violation}")
    if not (report.violations or options.keep):
        shutil.rmtree(root)
    return bool(report.violations)


if __name__ == "__main__":
    sys.exit(main())
