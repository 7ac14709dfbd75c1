"""The files that follow from a run's outcomes. Writing them again changes nothing."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping

from msgspec import structs

from labq.errors import BadInput
from labq.files import make_folder, write_text
from labq.model.outcome import Outcome
from labq.model.paths import read_outcome
from labq.model.states import State
from results.analysis.aggregate import Summary, summarize
from results.best import headline, noise_remark, outdone_remark
from results.catalog.digest import RUNNING, Digest, load, measure, save, stamp_of
from results.catalog.digesting import digest_of
from results.counts import spell_counts, verdict_of
from results.failures import error_report
from results.kinds import kind_of
from results.narrowing import config_text
from results.rundir import Conclusion
from results.tables.stored import results_table, summary_table, write_csv
from results.view import RunView
from results.yaml_writer import read_written

_MEASURE_S = 0.1  # a larger run's size is left to whoever lists it


def record(view: RunView, moved: Mapping[str, Outcome]) -> None:
    """Give each job that has ended its result.json and its line in the run's log."""
    events = []
    for name, outcome in moved.items():
        never_started = outcome.state is State.CANCELLED and not outcome.attempts
        if outcome.state.is_final and not never_started and view.run.job(name).accept(outcome):
            earlier = read_outcome(view.run.earlier(name).result)
            if earlier and (earlier.state, earlier.started) == (outcome.state, outcome.started):
                view.run.job(name).result.unlink()  # a rerun has moved the job's folder since this was read
                continue
            where = f" on {outcome.host}, attempt {outcome.attempts}" if outcome.host else ""
            events.append(f"{name} {outcome.state}{where}" + (f": {outcome.cause}" if outcome.cause else ""))
    if events:
        view.run.note(*events)


def write_tables(view: RunView) -> None:
    results = view.results
    write_csv(view.run.results_csv, results_table(view.plan, view.jobs, results))
    summary = summarize(view.plan, view.jobs, results)
    write_csv(view.run.summary_csv, summary_table(view.plan, view.jobs, results, summary, view.mixing()))
    save(view.run, digest_of(view, stamp_of(view.run) or RUNNING, summary))
    if view.has_ended:
        _write_best(view, summary)
    for path, table in kind_of(view).extra_tables().items():
        for folder in reversed(path.parents):
            if not folder.exists():
                make_folder(folder)
        write_csv(path, table)


def _write_best(view: RunView, summary: Summary) -> None:
    """best.yaml: the run's config with its best point alone, so that it can be submitted as it is."""
    plan = view.plan
    if not (ranked := summary.contenders()):
        view.run.best.unlink(missing_ok=True)
        return
    try:
        config = kind_of(view).narrowed(read_written(view.run.config.read_bytes()), ranked[0].point.jobs)
    except (BadInput, FileNotFoundError):  # its format has no such config, or config.yaml is damaged or gone
        view.run.best.unlink(missing_ok=True)
        return
    notes = [f"The best point of {view.run.path.name}: {headline(plan, ranked[0])}"]
    notes += filter(None, [outdone_remark(plan, summary, ranked), noise_remark(plan, ranked)])
    write_text(view.run.best, config_text(plan, config, "best", notes))


def write_errors(view: RunView) -> None:
    if report := error_report(view.run, view.jobs, view.outcomes):
        write_text(view.run.error_file, report)
    else:
        view.run.error_file.unlink(missing_ok=True)


def write_finished(view: RunView) -> None:
    """Write `_finished.txt`. Call this last, since readers take it to mean that every other file is final."""
    counts = view.counts()
    line = f"{verdict_of(counts)}: {spell_counts(counts)}"
    view.run.note(f"finished, {line}")
    view.run.write_conclusion(Conclusion(verdict_of(counts), dict(counts)))
    text = f"{line}\n{time.strftime('%Y-%m-%dT%H:%M:%S%z')}\n"
    if (digest := load(view.run, Digest)) and Counter(digest.counts) == counts:  # it came with the last tables
        save(view.run, structs.replace(digest, stamp=text))
    measure(view.run, text, _MEASURE_S)
    write_text(view.run.finished, text)
