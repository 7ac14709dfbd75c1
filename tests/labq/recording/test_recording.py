"""Chunks and frames on disk, the job that records them, and the Dataset that reads them."""

import os
import pickle
import random
import subprocess
import sys
import textwrap
from contextlib import suppress
from itertools import count

import numpy
import pytest
import torch
import webdataset

from labq.data import RecordedDataset, decode_frame
from labq.errors import BadInput
from labq.recording.frames import encode_frame
from results.recording.dataset import Dataset, Lister
from tests.recordings import keys_of, public_files, shard_members

both_formats = pytest.mark.parametrize("format", ["files", "tar"])


def dataset_in(path, format="files", n_chunks=2):
    dataset = Dataset(str(path), 0, n_chunks, 5, 0.8, format)
    dataset.dir.private.mkdir(parents=True, exist_ok=True)
    return dataset


def picture(seed, n):
    mask = numpy.full((8, 12), 300 + n)
    return {"camera": {"rgb": numpy.full((8, 12, 3), 20 * n, "uint8"), "mask": mask}, "key": f"{seed}-{n}"}


def record(dataset, seed, make=picture):
    chunk = dataset.chunk(seed)
    with chunk.staging() as folder:
        chunk.commit(folder, chunk.write(folder, (encode_frame(make(seed, n)) for n in range(5))))
    chunk.settle()


def complete(path, format):
    dataset = dataset_in(path, format)
    for seed in dataset.seeds:
        record(dataset, seed)
    dataset.write_split()
    return dataset


# Chunks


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


def test_a_chunk_is_listed_once_and_only_when_it_is_whole(tmp_path):
    dataset = dataset_in(tmp_path, n_chunks=4)
    lister = Lister(dataset)
    for seed in (2, 0):
        record(dataset, seed)
        lister.add([seed, 3])
        lister.add([seed])
    assert dataset.dir.keys_list.read_text().split() == keys_of([2, 0])
    with open(dataset.dir.keys_list, "a") as file:
        file.write("1-")
    record(dataset, 1)
    lister.add([1])
    assert dataset.dir.keys_list.read_text().split() == keys_of([0, 1, 2])
    assert dataset.dir.seeds_list.read_text() == "0\n1\n2\n"


def test_keys_keep_the_sides_that_cosypose_gave_them(tmp_path):
    theirs = keys_of([1, 0])  # in order of completion
    for split, keys in {"train": theirs[:8], "val": theirs[8:], "all": theirs}.items():
        dataset_in(tmp_path).dir.splits[split].write_bytes(pickle.dumps(keys))
    grown = dataset_in(tmp_path, n_chunks=3)
    grown.withdraw_split()
    assert not public_files(tmp_path)
    grown.write_split()
    assert grown.dir.read_keys("val") == ["0-3", "0-4", "2-4"] and grown.has_split()


def test_a_key_pickle_calls_nothing(tmp_path):
    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "called"),)

    folder = dataset_in(tmp_path).dir
    folder.splits["train"].write_bytes(pickle.dumps([Touch()]))
    assert folder.read_keys("train") is None and not (tmp_path / "called").exists()


# Frames


def test_a_camera_is_stored_as_cosypose_does_and_the_frame_is_left_alone():
    camera = {
        "rgb": torch.full((8, 12, 4), 77),
        "mask": numpy.eye(8, 12, dtype="uint8"),
        "depth": numpy.ones(3),
        "K": 1,
    }
    frame = {"camera": camera}
    stored = pickle.loads(encode_frame(frame))["camera"]
    assert (list(stored), stored["rgb"][:2], stored["mask"][1:4]) == (["rgb", "mask", "K"], b"\xff\xd8", b"PNG")
    back = decode_frame(encode_frame(frame, keep_depth=True))["camera"]
    assert back["rgb"].shape == (8, 12, 3) and (back["rgb"] == 77).all()
    assert (back["mask"] == camera["mask"]).all() and back["depth"].tolist() == [1, 1, 1]
    assert decode_frame(encode_frame([1, {"camera": 2}])) == [1, {"camera": 2}]


@pytest.mark.parametrize(
    ("camera", "remedy"),
    [
        ({"rgb": numpy.full((4, 4, 3), 0.5)}, "integers from 0 to 255"),
        ({"rgb": numpy.zeros((3, 8, 8), "uint8")}, "height x width x 3"),
        ({"mask": numpy.full((4, 4), -1)}, "add 1"),
    ],
)
def test_an_image_that_would_be_stored_wrongly_is_refused(camera, remedy):
    with pytest.raises(ValueError, match=remedy):
        encode_frame({"camera": camera})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_equal_tensors_give_equal_bytes(dtype):
    first, second = (torch.eye(3).to(dtype) for _ in range(2))
    assert encode_frame(first) == encode_frame(second)
    back = decode_frame(encode_frame(first))
    assert back.dtype == dtype and torch.equal(back, first)


# The job


def run_job(tmp_path, scene, seed=7):
    (tmp_path / "scene.py").write_text(textwrap.dedent(scene))
    dataset_in(tmp_path / "ds").dir.write_owner(tmp_path)
    program = f"""
        import pathlib, types
        from labq.recording.job import record_chunk
        record_chunk(
            ds_dir="ds", seed={seed}, n_frames_per_chunk=2, format="files", keep_depth=False, frame_timeout_s=100,
            scene_kwargs={{}}, function="scene.frames", context=types.SimpleNamespace(run_dir=pathlib.Path.cwd()),
        )
    """
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)], cwd=tmp_path, capture_output=True, text=True
    )


def test_generators_are_seeded_whenever_the_scene_imports_them(tmp_path):
    scene = """
        import random, sys
        import numpy
        numpy.random.rand(), random.random()
        def frames(seed, n_frames):
            yield "torch" in sys.modules
            import torch
            yield random.random(), numpy.random.rand(), torch.rand(1).item()
    """
    assert not run_job(tmp_path, scene).stderr
    had_torch, drawn = (pickle.loads((tmp_path / f"ds/dumps/7-{n}.pkl").read_bytes()) for n in range(2))
    expected = torch.rand(1, generator=torch.Generator().manual_seed(7)).item()
    assert not had_torch and drawn == (random.Random(7).random(), numpy.random.RandomState(7).rand(), expected)


def test_a_function_that_yields_too_few_frames_leaves_none(tmp_path):
    assert "yielded 1 frames" in run_job(tmp_path, "def frames(seed, n_frames): yield 1").stderr
    assert not public_files(tmp_path / "ds")


# Reading


@both_formats
def test_dataloader_workers_get_each_frame_decoded(tmp_path, format):
    complete(tmp_path, format)
    batches = list(torch.utils.data.DataLoader(RecordedDataset(tmp_path, split="train"), batch_size=3, num_workers=2))
    assert [key for batch in batches for key in batch["key"]] == keys_of([0, 1])[:8]
    camera = batches[0]["camera"]
    assert camera["rgb"][:, 0, 0, 0].tolist() == [0, 20, 40] and camera["mask"][:, 0, 0].tolist() == [300, 301, 302]
    assert list(RecordedDataset(tmp_path, "val", transform=lambda frame: frame["key"])) == ["1-3", "1-4"]


def test_shards_hold_the_bytes_of_the_files_and_need_nothing_private(tmp_path):
    files, tar = complete(tmp_path / "files", "files"), complete(tmp_path / "tar", "tar")
    assert shard_members(tar.dir.shard(1)) == {f"{key}.pkl": files.dir.frame(key).read_bytes() for key in keys_of([1])}
    samples = webdataset.WebDataset([str(tar.dir.shard(seed)) for seed in tar.seeds], shardshuffle=False)
    assert [(it["__key__"], decode_frame(it["pkl"])["key"]) for it in samples] == [(k, k) for k in keys_of([0, 1])]
    tar.dir.discard(tar.dir.chunks)
    assert RecordedDataset(tar.ds_dir)[-2]["key"] == "1-3"


def test_an_incomplete_or_damaged_dataset_says_what_to_do(tmp_path):
    dataset = complete(tmp_path, "files")
    dataset.dir.config.touch()
    os.truncate(dataset.dir.frame("0-1"), 50)
    with pytest.raises(BadInput, match=r"Frame 0-1 .* `labq verify"):
        RecordedDataset(tmp_path)[1]
    with pytest.raises(BadInput, match="Choose from train, val, all"):
        RecordedDataset(tmp_path, "test")
    dataset.withdraw_split()
    with pytest.raises(BadInput, match="is not complete"):
        RecordedDataset(tmp_path)
