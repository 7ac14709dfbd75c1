"""Small datasets, recorded in this process."""

import numpy
import pytest

from labq.recording.frames import encode_frame
from results.recording.dataset import Dataset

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
