"""Taking a `ds_dir` for a run: refusing what would harm it, mending what a crash left, and seeing what is done."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent

import labq
from broker import settings
from labq.errors import BadInput
from labq.files import age_s, locked, write_text
from labq.model.codec import Json
from labq.recording.chunks import Chunk, ChunkStatus
from labq.recording.job import chunk_metrics
from labq.recording.layout import DatasetDir, Owner, format_of, read_private, write_private
from producers.config.document import clip
from producers.paths import short_path
from producers.recording.config import Record, spell_config, stored_keys
from producers.submission import Done, Say, Submission
from results.recording.dataset import Dataset
from results.rundir import RunDir

_IMPORT_TIMEOUT_S = 60
_SAY_EVERY_S = 10
_RANGES_SHOWN = 20
# The job's interpreter need not have labq installed, and nothing beside labq is to become importable.
_PROBE = """\
import importlib.util, sys
sys.path[:] = filter(None, sys.path)
spec = importlib.util.spec_from_file_location("labq", sys.argv.pop(1))
sys.modules["labq"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["labq"])
from labq.recording.job import probe
probe(sys.argv.pop())
"""


@dataclass(frozen=True)
class DatasetDestination:
    dataset: Dataset
    config: Record
    submission: Submission
    if_exists: str = "refuse"  # refuse, resume or overwrite: what a new run does when `ds_dir` exists

    def check(self, run: RunDir | None, *, try_code: bool) -> None:
        self.dataset.dir.find_config()  # raises for a later release's layout, which not even --overwrite could clear
        if self.dataset.dir.path.exists():
            self._check_owner(run)
            if run is None and self.if_exists == "refuse":
                raise self._exists()
            self._check_scene()
        if try_code and self.config.check_scene:
            self._try_import()

    def survey(self, say: Say) -> Done:
        statuses = () if self.if_exists == "overwrite" else self._statuses(say)
        return self._by_job({chunk.seed: chunk_metrics(chunk, it.receipt) for chunk, it in statuses if it.receipt})

    def claim(self, run: RunDir, say: Say, *, is_new: bool) -> Done:
        folder = self.dataset.dir
        try:
            folder.path.mkdir(parents=True, exist_ok=self.if_exists != "refuse" or not is_new)
            folder.private.mkdir(exist_ok=True)
        except FileExistsError:
            raise self._exists() from None
        except OSError as error:
            raise BadInput(
                f"Cannot write in {folder.path}: {error.strerror}. Set `ds_dir` to another folder."
            ) from None
        with locked(folder.lock):
            self._check_owner(run)  # again, now that no other producer can come between
            self._check_scene()
            was_ours = folder.is_owned_by(run.path) and self.if_exists != "overwrite"
            folder.write_owner(run.path)
            try:
                if not was_ours:
                    folder.tidy()
                done = self._prepare(say)
            except BaseException:
                with suppress(OSError):
                    folder.write_owner(run.path, released=not was_ours)
                raise
            folder.beat()
        return self._by_job(done)

    def _prepare(self, say: Say) -> dict[int, dict[str, float]]:
        folder = self.dataset.dir
        if self.if_exists == "overwrite":
            self._clear()
        stored = None if self.if_exists == "overwrite" else stored_keys(folder)
        done = self._mend(say)
        was_split = folder.sides.exists() or folder.splits["all"].exists()
        if stored and stored.train_ratio != self.config.train_ratio and was_split:
            say("Keys that are in the split already keep their side. The new train_ratio decides only for the others.")
        is_foreign = folder.config.exists() and not format_of(folder.config)
        text = spell_config(self.config, self.dataset.ds_dir)
        write_text(folder.own_config if is_foreign else folder.config, text, durable=True)
        if not is_foreign:
            folder.own_config.unlink(missing_ok=True)
        return done

    def _by_job(self, by_seed: dict[int, dict[str, float]]) -> Done:
        jobs = self.submission.jobs
        return {job.name: by_seed[job.seed.data] for job in jobs if job.seed and job.seed.data in by_seed}

    def _statuses(self, say: Say) -> Iterator[tuple[Chunk, ChunkStatus]]:
        suspects = (read_private(self.dataset.dir.suspects) or {}).get("seeds", ())
        return inspect_chunks(self.dataset, set(suspects), say)

    def _mend(self, say: Say) -> dict[int, dict[str, float]]:
        dataset, done, damaged = self.dataset, {}, []
        for chunk, status in self._statuses(say):
            dataset.dir.beat()
            if status.receipt:
                chunk.adopt(status.receipt)
                done[chunk.seed] = chunk_metrics(chunk, status.receipt)
            elif status.fault:
                damaged.append(chunk)
        if len(done) < dataset.n_chunks or not dataset.has_split():
            dataset.withdraw_split()
        dataset.write_lists(done)
        for chunk in damaged:
            chunk.drop()
        dataset.dir.suspects.unlink(missing_ok=True)
        if damaged:
            say(f"Damaged chunks, to be recorded again: {spell_seeds([chunk.seed for chunk in damaged])}.")
        committed = os.listdir(dataset.dir.chunks) if dataset.dir.chunks.exists() else []
        if left_out := sorted(int(name) for name in committed if name.isdecimal() and int(name) not in dataset.seeds):
            say(f"This config leaves out recorded chunks: {spell_seeds(left_out)}. Their frames stay, unlisted.")
        return done

    def _clear(self) -> None:
        folder, given = self.dataset.dir, self.submission.config_path
        folder.clear()
        if not (given and folder.config.exists() and given.samefile(folder.config)):
            folder.config.unlink(missing_ok=True)
        folder.own_config.unlink(missing_ok=True)

    # Refusals

    def _exists(self) -> BadInput:
        return BadInput(
            f"{short_path(self.dataset.dir.path)} exists already. Add --resume to record what it lacks, "
            "add --overwrite to start again, or choose another `ds_dir`."
        )

    def _check_owner(self, run: RunDir | None) -> None:
        owner = live_owner(self.dataset.dir)
        if owner and not (run and os.path.realpath(owner.run) == os.path.realpath(run.path)):
            raise BadInput(
                f"{short_path(self.dataset.dir.path)} is being recorded by {owner.run}. Wait for that run, or stop it "
                f"with `labq cancel {owner.run}`. If it has died, try again in {settings.lease_s():g} s."
            )

    def _check_scene(self) -> None:
        if self.if_exists == "overwrite" or not (stored := stored_keys(self.dataset.dir)):
            return
        before, after = _flat(stored.scene()), _flat(self.config.scene())
        changed = [key for key in before | after if before.get(key) != after.get(key)]
        if changed:
            lines = (f"{key}: {clip(before.get(key, '(none)'))} -> {clip(after.get(key, '(none)'))}" for key in changed)
            raise BadInput(
                f"A resume cannot change the scene, or {short_path(self.dataset.dir.path)} would mix two datasets:\n"
                + indent("\n".join(lines), "  ")
                + "\nUndo that, choose another `ds_dir`, or start again with --overwrite."
            )

    def _try_import(self) -> None:
        """Refuse a scene whose import raises. A crash or a hang passes, since this host may differ from the workers."""
        plan, scene = self.submission.plan, self.config.scene_cls or self.config.function or ""
        if self.submission.snapshot.extra:  # the scene may need files that only the frozen copy has
            return
        with tempfile.TemporaryFile() as log:
            try:
                code = subprocess.call(
                    [plan.python, "-B", "-c", _PROBE, labq.__file__, scene],
                    cwd=plan.source,
                    env=os.environ | self.submission.env,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=log,
                    timeout=_IMPORT_TIMEOUT_S,
                )
            except (OSError, subprocess.TimeoutExpired):
                return
            log.seek(max(0, log.tell() - 8000))
            if code == 2:
                raise BadInput(
                    f"{scene} cannot be imported:\n{indent(log.read().decode(errors='replace'), '    ')}"
                    "Mend that. If only the workers can import it, add `check_scene: false` to the config."
                )


def inspect_chunks(dataset: Dataset, thorough: Collection[int], say: Say) -> Iterator[tuple[Chunk, ChunkStatus]]:
    said_at = time.monotonic()
    for count, seed in enumerate(dataset.seeds):
        if time.monotonic() - said_at > _SAY_EVERY_S:
            say(f"Checked {count:,} of {dataset.n_chunks:,} chunks.")
            said_at = time.monotonic()
        chunk = dataset.chunk(seed)
        yield chunk, chunk.inspect(thorough=seed in thorough)


def mark_suspects(folder: DatasetDir, seeds: list[int]) -> None:
    """Have the next resume read these chunks in full. Otherwise it reads only those whose size or time has changed."""
    with suppress(OSError):
        folder.private.mkdir(exist_ok=True)
        write_private(folder.suspects, {"seeds": seeds})


def last_owner(folder: DatasetDir) -> Owner | None:
    """The latest run that wrote here, unless this is only a copy of its dataset."""
    owner = folder.read_owner()
    return owner if owner and os.path.exists(owner.ds_dir) and folder.path.samefile(owner.ds_dir) else None


def live_owner(folder: DatasetDir) -> Owner | None:
    if not (owner := last_owner(folder)) or owner.released:
        return None
    return owner if age_s(folder.owner) < settings.lease_s() else None


def last_run(folder: DatasetDir) -> RunDir | None:
    """The run that a resume of the dataset goes on with, if that is still there and ours to write in."""
    owner = last_owner(folder)
    if not owner or not os.access(owner.run, os.W_OK) or not (run := RunDir(Path(owner.run))).is_run():
        return None
    dataset = run.read_plan(with_jobs=False)[0].dataset  # its number may have gone to another run since
    return run if dataset and dataset.ds_dir == owner.ds_dir else None


def spell_seeds(seeds: list[int]) -> str:
    """Ascending seeds, as in `3, 7-9`."""
    runs: list[list[int]] = []
    for seed in seeds:
        if runs and runs[-1][1] == seed - 1:
            runs[-1][1] = seed
        else:
            runs.append([seed, seed])
    spelt = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:_RANGES_SHOWN]]
    return ", ".join([*spelt, "..."] if len(runs) > _RANGES_SHOWN else spelt)


def _flat(scene: Json) -> dict[str, str]:
    named = {**scene, **{f"scene_kwargs.{name}": item for name, item in scene["scene_kwargs"].items()}}
    return {key: json.dumps(item, sort_keys=True) for key, item in named.items() if key != "scene_kwargs"}
