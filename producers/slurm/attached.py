"""A config's `slurm` block. A daemon holds the workers, so that they outlive the terminal and go with the run."""

from __future__ import annotations

import signal
import sys
from dataclasses import replace
from pathlib import Path

from broker import cluster, ondemand
from labq.errors import LabqError
from labq.files import locked, write_text
from labq.model import codec
from producers.slurm.batch import Batch
from producers.slurm.holder import Holder
from results.rundir import RunDir

IDLE_S = 300


def attach(run: RunDir, batch: Batch | None, *, was_live: bool = False) -> None:
    """Call once the run is in the ledger. A holder that is at work already takes the new `batch` over."""
    if not batch:
        run.slurm_batch.unlink(missing_ok=True)
        return
    write_text(run.slurm_batch, codec.dumps(batch))
    daemon = ondemand.Process(f"slurm-{run.read_info().id}", (sys.executable, "-m", __name__, str(run.path)))
    if not was_live:  # the holder of the run's last life may still be cancelling its jobs
        daemon.stop(30)
    daemon.ensure()


def main(run: RunDir) -> None:
    ledger, id = cluster.connect(), run.read_info().id

    def wanted() -> Batch | None:
        progress = ledger.progress(id)
        if not progress or progress.phase.is_over or not run.slurm_batch.exists():
            return None
        if not progress.held:  # without a consumer, the run never finishes and its workers stay
            ondemand.consumer().ensure()
        batch = codec.loads(Batch, run.slurm_batch.read_text("ascii"))
        return replace(batch, workers=0) if progress.paused_by else batch  # those that it has leave when they are idle

    holder = Holder(ledger, run.slurm_logs, IDLE_S, run.note)
    signal.signal(signal.SIGTERM, lambda *_: setattr(holder, "stopping", True))
    try:
        holder.hold(wanted)
    except LabqError as error:
        ledger.cancel_run(id, str(error).rstrip("."))


if __name__ == "__main__":
    run = RunDir(Path(sys.argv[1]))
    with locked(run.slurm_batch.with_suffix(".lock")):  # a resume on another host starts a second holder, which waits
        main(run)
