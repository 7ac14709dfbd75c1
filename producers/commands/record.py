"""The verbs of recorded datasets."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from labq.errors import BadInput, ExitCode
from labq.recording.layout import DatasetDir
from producers.commands.submit import LATEST, Request, config_options, submit_config, submit_new
from producers.config import Document, Node, fields, load
from producers.config.overrides import override
from producers.paths import short_path
from producers.planning.kinds import plan_document
from producers.planning.project import run_name
from producers.recording.config import dataset_config, stored_keys
from producers.recording.destination import (
    DatasetDestination,
    inspect_chunks,
    last_run,
    live_owner,
    mark_suspects,
    spell_seeds,
)
from producers.terminal.text import say
from results.recording.dataset import Dataset
from results.rundir import RunDir

_MAX_FAULTS = 50


@click.command()
@config_options
@click.option("--overwrite", is_flag=True, help="Remove the dataset in ds_dir, and record it anew.")
def record(overwrite: bool, **given: Any) -> ExitCode:
    """Record a dataset, a chunk of frames for each seed.

    \b
      labq record shapes.yaml
      labq record shapes.yaml --resume --set n_chunks=200
      labq record --resume data/shapes      with no config file
    """
    asked = Request(**given)
    if overwrite and asked.resume:
        raise BadInput("--resume keeps what is recorded, and --overwrite removes it. Give one of the two.")
    if overwrite and asked.config:
        return _start(load(asked.config, asked.overrides), "overwrite", asked)
    if asked.resume and os.sep in asked.resume and not os.path.exists(asked.resume):
        raise BadInput(f"There is no {asked.resume}. Give a dataset's folder, or a run's.")
    if asked.resume and os.path.isdir(asked.resume) and not RunDir(Path(asked.resume)).is_run():
        folder = DatasetDir(asked.resume)
        if not asked.config:
            return _resume_dataset(folder, asked)
        asked.overrides, asked.resume = [f"ds_dir={fields.unexpand(folder.path)}", *asked.overrides], LATEST
    if asked.config and asked.resume == LATEST:
        document = load(asked.config, asked.overrides)
        planned = plan_document(document, kind="record", check_files=False)
        run = last_run(Dataset.of(planned.plan).dir)
        if not (run and run.path.parent == planned.output and run.read_info().name == planned.plan.name):
            return _start(document, "resume", asked)
        asked.resume = str(run.path)
    return submit_config(asked, "record")


def _resume_dataset(folder: DatasetDir, asked: Request) -> ExitCode:
    if not (stored := dataset_config(folder)):
        raise BadInput(
            f"{short_path(folder.path)} has no config.yaml, so it is no dataset and no run. "
            "If it lost that file, name a config: labq record CONFIG --resume."
        )
    if run := last_run(folder):
        keys = stored_keys(folder)  # the user may have raised `n_chunks` there, to grow the dataset
        asked.overrides = [*([f"n_chunks={keys.n_chunks}"] if keys else []), *asked.overrides]
        asked.resume = str(run.path)
        return submit_config(asked, "record")
    root = stored.put(["ds_dir"], Node.of(fields.unexpand(folder.path)))
    root = root.put(["name"], Node.of(run_name(folder.path.name)))
    return _start(Document(override(root, asked.overrides)), "resume", asked)


def _start(document: Document, if_exists: str, asked: Request) -> ExitCode:
    """A new run on a `ds_dir` that may exist."""
    planned = plan_document(document, kind="record")
    assert isinstance(planned.destination, DatasetDestination)
    return submit_new(replace(planned, destination=replace(planned.destination, if_exists=if_exists)), asked)


@click.command()
@click.argument("ds_dir", type=click.Path())
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def verify(ds_dir: str, as_json: bool) -> ExitCode:
    """Read a dataset, and report missing and damaged chunks.

    The exit code is 0 only for a complete dataset. `labq record --resume DS_DIR`
    records the others again.

    \b
      labq verify data/shapes
    """
    folder = DatasetDir(os.path.expanduser(ds_dir))
    if not (keys := stored_keys(folder)):
        raise BadInput(f"There is no {short_path(folder.config)}. Give the `ds_dir` of a recorded dataset.")
    dataset = keys.dataset(str(folder.path))
    whole: list[int] = []
    missing: list[int] = []
    damaged: dict[int, str] = {}
    for chunk, finding in inspect_chunks(dataset, dataset.seeds, say):
        if finding.fault:
            damaged[chunk.seed] = finding.fault
        else:
            (whole if finding.receipt else missing).append(chunk.seed)
    if damaged:
        mark_suspects(folder, list(damaged))
    faults = [] if missing or damaged else dataset.faults_of_index()
    is_complete = not (missing or damaged or faults)
    n_frames = len(whole) * keys.n_frames_per_chunk
    if as_json:
        counts = {"chunks": len(whole), "n_chunks": keys.n_chunks, "frames": n_frames}
        print(json.dumps({"complete": is_complete, **counts, "missing": missing, "damaged": damaged, "index": faults}))
    else:
        lines = [f"missing chunks: {spell_seeds(missing)}"] if missing else []
        lines += [f"damaged chunk {seed}: {fault}" for seed, fault in list(damaged.items())[:_MAX_FAULTS]]
        if len(damaged) > _MAX_FAULTS:
            lines.append(f"... and {len(damaged) - _MAX_FAULTS:,} more damaged chunks")
        verdict = "complete" if is_complete else "incomplete"
        print(*lines, *faults, f"{verdict}: {len(whole):,} of {keys.n_chunks:,} chunks, {n_frames:,} frames", sep="\n")
    if owner := live_owner(folder):
        say(f"{owner.run} is still recording it.")
    elif not is_complete:
        say(f"To mend it: labq record --resume {short_path(folder.path, quoted=True)}")
    return ExitCode.OK if is_complete else ExitCode.FAILED
