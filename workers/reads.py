"""What an attempt touched in its frozen source, and whose work it took up. The job's side is startup/_labq_reads.py."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from labq.errors import BadInput
from labq.files import exists_now
from labq.model.attempt import AttemptSpec
from labq.model.code import UNKNOWN, Reads, load_listing, load_reads, store_reads
from labq.model.outcome import Outcome
from labq.model.outputs import digest_of_outputs, outputs_of
from labq.model.paths import AttemptDir, RunPaths, read_outcome
from labq.reading.sources import Sources
from workers.launch import Launch
from workers.runner.startup import _labq_reads as notes
from workers.workspaces import AttemptPaths

# The worker's own notes: the source's digest, the plan's generation, and that the job's folders were not empty.
_SOURCE, _GENERATION, _HAD_FILES = "DGF"


def begin_notes(spec: AttemptSpec, paths: AttemptPaths, launch: Launch) -> None:
    """Make the file that a rank's processes append to, with what its command shows."""
    if not (launch.source and spec.origin.source_digest):
        return
    places, cwd = notes.Places(str(launch.cwd), [str(launch.source)]), str(launch.cwd)
    argv, template = launch.argv or [launch.python], spec.work.stage.template

    def named(words: list[str]) -> set[str]:
        found = (places.of_named(os.path.join(cwd, path)) for path in notes.paths_in(words) if "\0" not in path)
        return {place for place in found if place is not None}

    # The top folder in a variable is mostly `PYTHONPATH=.`.
    settings = [*spec.secrets.env.values(), *(launch.env[name] for name in launch.own_variables)]
    arguments = named([*argv, *map(str, launch.params.values())])
    arguments |= named([*settings, *(template.parts if template else ())]) - {""}
    lines = [_SOURCE + spec.origin.source_digest, _GENERATION + spec.generation]
    lines += [notes.NAMED + place for place in arguments]
    told = {**launch.env, "PYTHONPATH": notes.STARTUP, "LABQ_CONTEXT": "", "LABQ_FROZEN": ""}
    with suppress(OSError, ValueError):  # without notes, nothing is proved
        # A wrapper around the run's own Python is trusted, if that Python then begins its notes.
        if unseen := notes.unseen_program(argv, told, cwd) if argv[0] != launch.python else None:
            lines.append(notes.UNSEEN + unseen)
        if notes.INSTALLED in f"{cwd}/{launch.cwd.resolve()}/":  # its processes would pass over every file
            lines.append(notes.UNSEEN + launch.python)
        if spec.number > 1 and any(os.path.isdir(folder) and os.listdir(folder) for folder in paths.folders):
            lines.append(_HAD_FILES)
        _notes_file(paths.attempt, launch.rank).write_bytes(notes.encode(lines))


def with_reads(spec: AttemptSpec, paths: AttemptPaths, outcome: Outcome, *, has_failed: bool) -> Outcome:
    """With `reads` and `went_on_from`, and with `inputs`, `outputs` and `ran_as` unless it failed."""
    if not outcome.source:
        return outcome
    run = RunPaths(paths.run_dir)
    own = _Notes(paths.attempt, sum(share.ranks for share in outcome.shares or ()))
    by_source = {outcome.source: own.reads}
    with suppress(OSError, BadInput):
        for source, reads in [*_earlier_attempts(spec, paths, own), *_upstream(spec, run)]:
            by_source[source] = by_source.get(source, Reads()) | reads
    digests = dict.fromkeys(by_source, "")
    with suppress(OSError):
        digests = {source: store_reads(run, reads) for source, reads in by_source.items()}
    outcome = replace(outcome, reads=digests.pop(outcome.source) or None, went_on_from=digests or None)
    with suppress(OSError, BadInput):
        if not has_failed:
            inputs = _generations(spec, paths, own)
            outputs = digest_of_outputs(outputs_of(paths.job))
            return replace(outcome, inputs=inputs, outputs=outputs, ran_as=spec.work.job.id)
    return outcome


def _notes_file(attempt: AttemptDir, rank: int | None) -> Path:
    return attempt.path / f".context{rank or ''}.json{notes.SUFFIX}"


class _Notes:
    """Those of all of an attempt's ranks."""

    def __init__(self, attempt: AttemptDir, ranks: int = 0) -> None:
        found: dict[str, set[str]] = defaultdict(set)
        for rank in {*attempt.ranks(), *range(ranks)}:
            lines = []
            with suppress(OSError):
                if exists_now(path := _notes_file(attempt, rank)):
                    lines = notes.decode(path.read_bytes())
            for line in lines:
                found[line[:1]].add(line[1:])
            if notes.BEGAN not in lines:
                found[notes.UNSEEN] |= UNKNOWN.unseen
        kinds = (notes.UNSEEN, notes.OPENED, notes.NAMED, notes.LISTED, notes.SEARCHED, notes.IMPORTED)
        self.reads = Reads(*(frozenset(found[kind]) for kind in kinds))
        self.source = min(found[_SOURCE], default=None)
        self.generation = min(found[_GENERATION], default="?")
        self.had_files = _HAD_FILES in found


def _generations(spec: AttemptSpec, paths: AttemptPaths, own: _Notes) -> list[str]:
    """Its own comes last, after those of the attempts whose files it may have used."""
    earlier = map(paths.job.attempt, range(1, spec.number) if own.had_files else ())
    return [*sorted({_Notes(each).generation for each in earlier} - {own.generation}), own.generation]


def _earlier_attempts(spec: AttemptSpec, paths: AttemptPaths, own: _Notes) -> Iterator[tuple[str, Reads]]:
    """Where its steps do not tell whether it went on, it is taken to have if there was anything to go on from."""
    if spec.number > 1:
        history = Sources(spec.work.stage, paths.attempt, paths.folders, is_complete=False).history
        could_go_on = own.had_files or _read_what_jobs_wrote(RunPaths(paths.run_dir), own)
        for attempt in (history.possible if could_go_on else history.certain)[:-1]:
            earlier = _Notes(attempt)
            if source := earlier.source or (read_outcome(attempt.result) or Outcome()).source:
                yield source, earlier.reads


def _read_what_jobs_wrote(run: RunPaths, own: _Notes) -> bool:
    """As one does that keeps its checkpoint in the shared src/."""
    if not (own.source and (listing := load_listing(run, own.source))):
        return True
    paths = (run.src.resolve() / place for place in own.reads.opened - listing.files.keys())
    return any(path.is_file() and path.resolve() == path for path in paths)


def _upstream(spec: AttemptSpec, run: RunPaths) -> Iterator[tuple[str, Reads]]:
    """The jobs whose outputs it was given."""
    for name in spec.work.job.upstream.values():
        outcome = run.job(name).stored_outcome()
        if outcome.source:
            for source, digest in {outcome.source: outcome.reads, **(outcome.went_on_from or {})}.items():
                yield source, load_reads(run, digest) or UNKNOWN
