"""A chunk on disk is whole or missing."""

import os
import sys
from contextlib import suppress
from itertools import count

import pytest

from labq.recording.frames import encode_frame
from tests.labq.recording.datasets import both_formats, complete, dataset_in, record
from tests.recordings import public_files


@both_formats
def test_a_stale_attempt_cannot_change_a_finished_chunk(tmp_path, format):
    dataset = dataset_in(tmp_path, format)
    chunk = dataset.chunk(0)
    with chunk.staging() as folder:
        receipt = chunk.write(folder, [encode_frame("stale")] * 5)
        record(dataset, 0)
        finished = public_files(tmp_path)
        chunk.commit(folder, receipt)
        chunk.settle()
    assert public_files(tmp_path) == finished and chunk.inspect(thorough=True).receipt


def test_an_attempt_from_before_a_takeover_cannot_commit(tmp_path):
    dataset = dataset_in(tmp_path)
    chunk = dataset.chunk(0)
    with chunk.staging() as folder:
        receipt = chunk.write(folder, [encode_frame("the old scene")] * 5)
        dataset.dir.tidy()
        with pytest.raises(FileNotFoundError):
            chunk.commit(folder, receipt)
    assert not public_files(tmp_path) and not chunk.receipt()


@both_formats
def test_a_kill_before_any_step_leaves_a_chunk_whole_or_missing(tmp_path, format):
    record(dataset_in(tmp_path / "clean", format), 0)
    seen = set()
    for step in count():
        dataset = dataset_in(tmp_path / str(step), format)
        if not (child := os.fork()):
            steps = count()
            sys.addaudithook(lambda *_, steps=steps, step=step: next(steps) == step and os._exit(9))
            with suppress(BaseException):
                record(dataset, 0)
            os._exit(0)
        was_killed = os.waitpid(child, 0)[1] != 0
        finding = dataset.chunk(0).inspect(thorough=True)
        assert not finding.fault
        assert finding.receipt or not public_files(dataset.dir.path)
        seen.add((bool(finding.receipt), dataset.chunk(0).is_settled()))
        record(dataset, 0)
        assert public_files(dataset.dir.path) == public_files(tmp_path / "clean")
        if not was_killed:
            break
    assert seen == {(False, False), (True, False), (True, True)}


@both_formats
def test_damage_is_found_with_a_receipt_and_without(tmp_path, format):
    dataset = complete(tmp_path, format)
    path = dataset.dir.shard(1) if format == "tar" else dataset.dir.frame("1-3")
    data = path.read_bytes()
    path.write_bytes(data[:600] + bytes([data[600] ^ 1]) + data[601:])
    assert "has changed" in dataset.chunk(1).inspect().fault
    dataset.dir.discard(dataset.dir.chunks)
    path.write_bytes(data[:600])
    assert dataset.chunk(1).inspect().fault and dataset.chunk(0).inspect().receipt
