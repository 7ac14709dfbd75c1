"""The way into reuse for a submit, a resume and a dry run, and what they tell the user about it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from secrets import token_hex

from labq.errors import BadInput
from labq.model.code import load_listing
from labq.model.outcome import Outcome
from labq.model.spec import Job
from labq.model.text import counted, first_few
from producers.source.snapshot import Snapshot, listing_of
from producers.submission import Say, Submission
from producers.submitting.reuse.finding import Finder, Findings, refusal
from producers.submitting.reuse.inputs import gather, store_inputs
from producers.submitting.reuse.taking import take
from producers.submitting.reuse.variables import Signer
from results.rundir import RunDir

PATIENCE_S = 0.2  # for a submit that did not ask
_REASONS_SHOWN = 3  # by a submit. A dry run shows all
_LARGE_BYTES = 1 << 30


class Reuse:
    """For one generation of a run. With a snapshot, `run` has just been frozen from it, or is None in a dry run."""

    def __init__(
        self, submission: Submission, snapshot: Snapshot | None, run: RunDir | None, *, is_dry: bool = False
    ) -> None:
        self.generation = token_hex(4)
        self._submission, self._run, self._is_dry = submission, run, is_dry
        self._unfrozen = snapshot if is_dry else None
        self._refusal, self._sign = refusal(submission), Signer(creates=not is_dry)
        if submission.plan.frozen and not (submission.destination or submission.plan.dept):
            self._inputs = gather(submission, snapshot, None if self._unfrozen else run, self._sign)
            if run and not is_dry:
                store_inputs(run, self.generation, self._inputs)

    def find(self, jobs: list[Job], ended: Mapping[str, Outcome], patience_s: float = math.inf) -> Findings:
        listing, reason = None, self._refusal
        if not reason and self._unfrozen:
            listing = listing_of(self._unfrozen)
        elif not reason and self._run and self._inputs.source:
            listing = load_listing(self._run, self._inputs.source)
        if not listing:
            return Findings(reasons={job.name: reason or "the files of its source are not known" for job in jobs})
        return Finder(self._submission, self._inputs, listing, self._sign, patience_s).find(jobs, self._run, ended)

    def take(self, jobs: list[Job], outcomes: Mapping[str, Outcome], say: Say) -> dict[str, Outcome]:
        """Copy what can be reused of these jobs, if the config asks for that, and return their outcomes."""
        assert self._run
        if not self._submission.reuse or not jobs:
            return {}
        found, by_name, taken = self.find(jobs, outcomes), {job.name: job for job in jobs}, {}
        if (size := sum(match.bytes for match in found.matches.values())) > _LARGE_BYTES:
            say(f"Copying {size / 1e9:.1f} GB of earlier outputs.")
        for name, match in list(found.matches.items()):
            try:
                if not found.reasons.keys().isdisjoint(by_name[name].upstream.values()):
                    raise OSError("the job that it follows was not")
                attempts = max(outcomes.get(name, Outcome()).attempts, self._run.job(name).last_attempt())
                taken[name] = take(match, self._run, by_name[name], self.generation, attempts)
            except OSError as error:
                del found.matches[name]
                found.reasons[name] = f"it could not be copied: {error.strerror or error}"
        if taken:
            self._run.note(*(f"{name} reused from {outcome.reused_from}" for name, outcome in taken.items()))
        self._report(found, say)
        return taken

    def preview(self, jobs: list[Job], outcomes: Mapping[str, Outcome], say: Say) -> Findings:
        self._report(found := self.find(jobs, outcomes), say)
        return found

    def _report(self, found: Findings, say: Say) -> None:
        total = counted(len(found.matches) + len(found.reasons), "job")
        lines = [f"{'Would reuse' if self._is_dry else 'Reusing'} {len(found.matches):,} of {total}{_whence(found)}."]
        groups = defaultdict(list)
        for name, reason in found.reasons.items():
            groups[reason].append(name)
        ranked = sorted(groups.items(), key=lambda group: -len(group[1]))
        for reason, names in ranked if self._is_dry else ranked[:_REASONS_SHOWN]:
            lines.append(f"  {names[0]}{f' and {len(names) - 1:,} more' if names[1:] else ''}: {reason}")
        if not self._is_dry and ranked[_REASONS_SHOWN:]:
            lines.append("  --dry-run gives the other reasons.")
        if (search := self._submission.plan.search) and search.grows and not self._refusal:
            lines.append("  The points that the search draws later always run.")
        say("\n".join(lines))

    def offer(self, say: Say) -> None:
        """Say how much `--reuse` would have spared, as far as that is quickly seen."""
        with suppress(OSError, BadInput):
            jobs = self._submission.jobs
            if not self._refusal and (found := self.find(jobs, {}, PATIENCE_S)).matches:
                some = f"{'' if found.has_all_runs else 'at least '}{len(found.matches):,}"
                proviso = "" if found.has_all_data else ", if their data is unchanged"
                say(f"With --reuse, {some} of {counted(len(jobs), 'job')} could be taken{_whence(found)}{proviso}.")


def _whence(found: Findings) -> str:
    runs = [name for name, _ in Counter(match.run.path.name for match in found.matches.values()).most_common()]
    return f" from {first_few(runs)}" if runs else ""
