"""The Dataset that reads a recording."""

import os

import pytest
import torch
import webdataset

from labq.data import RecordedDataset, decode_frame
from labq.errors import BadInput
from tests.labq.recording.datasets import both_formats, complete
from tests.recordings import keys_of, shard_members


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
