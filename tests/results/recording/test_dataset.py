"""A dataset's lists and its split."""

import os
import pickle

from results.recording.dataset import Lister
from tests.labq.recording.datasets import dataset_in, record
from tests.recordings import keys_of, public_files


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
