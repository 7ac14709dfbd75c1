"""The consumer's work on one run, in a thread of its own, so that one slow disk or mail server delays no other run."""

from __future__ import annotations

import logging
import os
import threading
import time
from contextlib import suppress

from broker import cluster, settings
from broker.ledger import Ledger
from broker.records import RunEntry, RunProgress
from broker.remote.files.fetching import abandon
from labq.errors import LabqError, NoBroker
from labq.files import exists_now, is_out_of_reach
from labq.model.handover import hand_over, is_anothers
from labq.model.outcome import Outcome
from labq.model.states import Phase
from results import crosstalk, outputs
from results.earlier import remove_replaced
from results.kinds import RunKind, kind_of
from results.mail.message import compose
from results.mail.smtp import MailError, deliver
from results.order.ordering import Ordering
from results.page.writer import PageWriter
from results.rundir import RunDir
from results.throttle import Throttle
from results.triage import Triage
from results.view import RunView

logger = logging.getLogger("labq.consumer")

MAIL_RETRY_S = (2, 10, 30, 60, 120, 300, 600, 1800)  # the pauses between tries, about 50 minutes in all
_GATHER_S, _MAX_GATHER_S = 0.02, 0.1
_LARGE_RUN = 10_000  # jobs, whose tables take a second to write


class RunFollower(threading.Thread):
    def __init__(self, ledger: Ledger, entry: RunEntry) -> None:
        super().__init__(name=entry.label, daemon=True)
        self.wake = threading.Event()
        self._ledger = ledger
        self._id = entry.id
        self._run = RunDir(entry.dir)
        self._dismissed = threading.Event()
        self._unrecorded: dict[str, Outcome] = {}
        self._kind: RunKind | None = None
        self._triage: Triage | None = None
        self._ordering: Ordering | None = None
        self._page = PageWriter()
        self._gather_s = _GATHER_S
        self._stale_tables = True
        self._beat_at = 0.0
        self._tables_throttle = Throttle(rest_per_cost=10, least_rest_s=0.5)
        self._review_throttle = Throttle(rest_per_cost=100, least_rest_s=5, starts_resting=True)
        self._complaint = ""
        self._has_finished = False
        self._mailed: str | None = None  # the generation whose mail needs no further try

    def dismiss(self) -> None:
        self._dismissed.set()
        self.wake.set()

    def run(self) -> None:
        self._follow()
        if not self._has_finished:
            with suppress(Exception):  # what is wrong with the run has been said
                self._rewrite_if_finished()

    def _rewrite_if_finished(self) -> None:
        """A consumer that wakes from a freeze ends its step, and may so put old files over those of its successor."""
        view = RunView(self._run, self._ledger)
        progress = self._ledger.progress(self._id)
        if progress.done if progress else self._run.finished.exists():
            outputs.record(view, view.refresh())
            outputs.write_tables(view)
            self._page.write(kind_of(view))

    def _follow(self) -> None:
        view = None
        while not self._dismissed.is_set():
            self.wake.clear()
            try:
                try:
                    view = view or RunView(self._run, self._ledger)
                    if self._step(view):
                        return
                except NoBroker:
                    raise
                except Exception as error:  # one bad run must not stop the consumer, or stay open for ever
                    if self._give_up_on(error):
                        return
            except NoBroker:
                pass
            self._dismissed.wait(self._gather_s)  # lets a burst of events become one step
            self.wake.wait(self._kind.pause_s if self._kind else settings.tick_s() / 2)

    def _step(self, view: RunView) -> bool:
        """Returns whether the run needs nothing more."""
        moved = view.refresh()
        self._unrecorded.update(moved)
        # The faster jobs come, the more of them share a step. A search's workers wait for the step, so not there.
        self._gather_s = _GATHER_S if view.plan.search else min(_MAX_GATHER_S, _GATHER_S * max(1, len(moved)))
        if not (progress := view.progress):
            return True
        if progress.notes:
            self._run.write_limit(view.plan.policy.max_parallel, progress.limit)
            self._run.note(*progress.notes.values())
            self._ledger.noted(self._id, max(progress.notes))
        if progress.phase is Phase.LIVE:  # while a resume submits, the ledger still shows failures that it will undo
            if not self._triage or self._triage.plan is not view.plan:
                self._triage, moved = Triage(view, self._ledger), view.outcomes
            if self._triage.step(moved):
                return False
        if progress.cancelling:
            self._ledger.cancel_rest(self._id)
        if not progress.done and not progress.cancelled and exists_now(self._run.abort):
            self._ledger.cancel_run(self._id, "abort.txt asked the run to stop")
        if time.monotonic() >= self._beat_at:
            self._run.beat(cluster.name())
            self._beat_at = time.monotonic() + settings.tick_s()
        self._stale_tables |= bool(self._unrecorded)
        self._ordering_of(view, progress).follow(view.outcomes, self._unrecorded)
        outputs.record(view, self._unrecorded)
        self._kind = kind_of(view, self._kind)
        self._kind.advance(self._unrecorded)
        self._unrecorded = {}
        if progress.done:
            return self._finish(view, progress)
        # A large run that is cancelled ends as soon as its jobs have stopped, and would then write all this again.
        if progress.cancelled and len(view.jobs) > _LARGE_RUN:
            return False
        if self._stale_tables and self._tables_throttle.is_due:
            with self._tables_throttle.working():
                outputs.write_tables(view)
            self._stale_tables = False
        if self._review_throttle.is_due:
            with self._review_throttle.working():
                crosstalk.review(view)
        self._page.keep_current(self._kind, has_moved=bool(moved))
        return False

    def _ordering_of(self, view: RunView, progress: RunProgress) -> Ordering:
        if not self._ordering or self._ordering.generation != progress.generation:
            self._ordering = Ordering(self._ledger, self._run, self._id, progress.generation, view.plan, view.jobs)
        return self._ordering

    def _finish(self, view: RunView, progress: RunProgress) -> bool:
        if not progress.phase.is_over:
            if not self._conclude(view, progress):
                return False
            outputs.write_tables(view)
            outputs.write_errors(view)
            self._ordering_of(view, progress).save(view.outcomes)
            crosstalk.review(view)
            self._page.write(kind_of(view, self._kind))
            remarks = self._mail(view, progress)
            with self._run.lock():
                if not self._still_stands(progress):
                    return False
                outputs.write_finished(view)
                self._has_finished = True
                self._ledger.mark_finished(self._id, progress.generation, remarks)
            logger.info("finished %s", self.name)
        for pause_s in MAIL_RETRY_S:
            if self._mailed == progress.generation:
                break
            if self._is_interrupted(progress, pause_s):
                return False
            self._mail(view, progress)
        return self._ledger.close(self._id, progress.generation)

    def _conclude(self, view: RunView, progress: RunProgress) -> bool:
        """False if the run was resumed meanwhile, or some outcomes had to be corrected."""
        with self._run.lock():
            if not self._still_stands(progress):
                return False
            self._hand_over_lost(view)
            self._run.remove_slots()
            self._run.remove_transfers()
            remove_replaced(self._run, view.outcomes, abandon)
            corrected = kind_of(view, self._kind).conclude()
            self._ledger.put_jobs(self._id, ((job, corrected[job.name]) for job in view.jobs if job.name in corrected))
            return not corrected

    def _hand_over_lost(self, view: RunView) -> None:
        """A worker that was killed could not hand over its jobs' files. A consumer of the same account can."""
        if not is_anothers(self._run):
            return
        ended_badly = [(self._run.job(name), each) for name, each in view.outcomes.items() if not each.state.is_good]
        lost = [
            job.path for job, each in ended_badly if each.attempts and not job.attempt(each.attempts).result.exists()
        ]
        if lost:
            hand_over(self._run, *lost, self._run.src, *self._run.slots())

    def _still_stands(self, progress: RunProgress) -> bool:
        """False after a resume, and after more jobs came from a producer that had been given up for dead."""
        now = self._ledger.progress(self._id)
        return now is not None and (now.generation, now.counts) == (progress.generation, progress.counts)

    def _is_interrupted(self, progress: RunProgress, pause_s: float) -> bool:
        """Wait, unless the run is resumed or passes to another consumer."""
        deadline = time.monotonic() + pause_s
        while time.monotonic() < deadline and not self._dismissed.is_set():
            if self.wake.wait(deadline - time.monotonic()):
                self.wake.clear()
                now = self._ledger.progress(self._id)
                if not now or now.generation != progress.generation:
                    return True
        return self._dismissed.is_set()

    def _mail(self, view: RunView, progress: RunProgress) -> str:
        """Try once to send the run's mail. Returns what the producer should hear of it."""
        entry = self._ledger.entry(self._id)
        if self._mailed == progress.generation or not entry or not (mail := entry.secrets.mail):
            self._mailed = progress.generation
            return ""
        # On the local cluster the submitter's settings count, whichever of her commands started this consumer.
        submitter = entry.secrets.base_env or {}
        again = False
        try:
            message = compose(kind_of(view, self._kind), progress.age_s)
            uses_her_server = submitter and (mail.host or "LABQ_SMTP_HOST" in submitter)
            deliver(message, mail, submitter if uses_her_server else os.environ)
            remark = f"mailed {', '.join(mail.to)}"
        except Exception as error:  # mail never fails a run
            again = isinstance(error, MailError) and error.temporary
            remark = f"mail was not sent{', and will be tried again' if again else ''}: {error}"
        if not again:
            self._mailed = progress.generation
        logger.info("%s: %s", self.name, remark)
        with suppress(OSError):
            self._run.note(remark)
        return remark

    def _give_up_on(self, error: Exception) -> bool:
        """End a run whose files cannot be written once its jobs have ended. Until then, the fault may be mended."""
        if is_out_of_reach(self._run.path):  # neither deleted nor beyond mending: its server will be back
            return False
        gone = not self._run.is_run()
        complaint = f"{self._run.path} is gone" if gone else f"its files could not be written: {error}"
        if complaint != self._complaint:
            logger.error("%s: %s", self.name, complaint, exc_info=not isinstance(error, (OSError, LabqError)))
            self._complaint = complaint
        # An unmounted file system takes the output root with it; a deleted run usually leaves it.
        if gone and (cluster.is_local() or self._run.path.parent.is_dir()):
            self._ledger.cancel_run(self._id, "its run directory was deleted")
        progress = self._ledger.progress(self._id)
        if progress and progress.growing and all(state.is_final for state, n in progress.counts.items() if n):
            self._ledger.cancel_run(self._id, complaint)  # or it would wait for ever for its next point
        if progress and progress.done and not (gone and not progress.cancelled and not cluster.is_local()):
            self._ledger.mark_finished(self._id, progress.generation, complaint)
            return self._ledger.close(self._id, progress.generation)
        return not progress
