"""Every helper behind one face, for the contract: given a `Source`, it yields the numbers that a child made.

Spawned children import this file, so it imports torch only where a helper needs it.
"""

import itertools
import os
import signal
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import labq

WIDTH = 16_384  # large enough to go through shared memory
CACHED = 2  # samples in a cache


class Broken(Exception):
    pass


@dataclass
class Source:
    """Makes a row of its number, and notes that it did. At number `at` it does what `then` says."""

    folder: Path
    at: int = -1
    then: str = ""
    width: int = WIDTH
    baggage: Any = None

    def __getitem__(self, number):
        with open(self.folder / "made", "a") as file:
            print(number, os.getpid(), file=file)
        if number == self.at and self.then == "raise":
            raise Broken(f"at {number}")
        if number == self.at and self.then == "hang":
            time.sleep(600)
        return np.full((1, self.width + (number == self.at and self.then == "widen")), number, np.float32)

    def made(self):
        """(number, pid) for each row that was begun."""
        with suppress(FileNotFoundError):
            return [tuple(map(int, line.split())) for line in (self.folder / "made").read_text().split("\n")[:-1]]
        return []


def rows(source):
    yield from map(source.__getitem__, itertools.count())


def number_of(row):
    assert row.min() == row.max()
    return int(row.max())


@contextmanager
def background(source, method):
    with labq.data.background(rows, source, start_method=method) as stream:
        yield map(number_of, stream)


@contextmanager
def load_samples(source, method):
    with labq.data.load_samples(source, itertools.count(), workers=1, start_method=method) as stream:
        yield (number_of(sample) for _, sample in stream)


@contextmanager
def prefetcher(source, method):
    with labq.data.Prefetcher(labq.data.background(rows, source, start_method=method), device="cpu") as batches:
        yield map(number_of, batches)


@contextmanager
def rebatch(source, method):
    with labq.data.background(rows, source, start_method=method) as stream:
        yield (number_of(row) for batch in labq.data.rebatch(stream, 3) for row in batch)


@dataclass
class Continuing:
    """Each cache goes on where the one before it ended."""

    source: Source

    def __call__(self, _):
        return self.source[len(self.source.made())]


@contextmanager
def cache(source, method):
    def epochs():
        while True:
            yield from map(number_of, samples)
            samples.rotate(wait=True)

    with labq.data.RotatingCache(Continuing(source), CACHED, source.folder / "cache", start_method=method) as samples:
        yield epochs()


def write(channel, source):
    for row in rows(source):
        channel.put({"row": row})


@contextmanager
def channel(source, method):
    import torch

    with labq.parallel.TensorChannel({"row": ((4, source.width), torch.float32)}) as batches:
        yield (number_of(batch["row"]) for batch in batches.start(write, source, start_method=method))


@dataclass
class World:
    source: Source
    steps: int = -1

    def __call__(self):
        return self

    def reset(self, seed=None):
        return np.zeros(self.source.width, np.float32), {}

    def step(self, action):
        self.steps += 1
        return self.source[self.steps][0], 0.0, False, False, {}


def stand_still(_, observations):
    return observations[:, 0]


@contextmanager
def collector(source, method):
    with labq.parallel.Collector(World(source), act=stand_still, workers=1, start_method=method) as rollouts:
        yield (number_of(rollouts.collect(1)["next_obs"]) for _ in itertools.count())


class Making(labq.parallel.Routine):
    process = True

    def __init__(self, source):
        self.source, self.numbers = source, iter(range(sys.maxsize))  # `itertools.count` does not pickle in 3.14

    def step(self):
        return self.source[next(self.numbers)]


@contextmanager
def pipeline(source, method):
    with labq.parallel.Pipeline(
        Making(source), labq.parallel.Routine(number_of), grace_s=0.2, start_method=method
    ) as numbers:
        yield iter(numbers)


HELPERS = [background, load_samples, prefetcher, rebatch, cache, channel, collector, pipeline]


def shared_memory():
    """What this process maps or has open in /dev/shm. The helpers' files there have no names."""
    found = [line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/" in line]
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            found += [link] if (link := os.readlink(descriptor)).startswith("/dev/shm/") else []
    return set(found)


def source_for(helper, folder, **options):
    (folder := Path(folder, helper.__name__)).mkdir(parents=True)
    return Source(folder, **options)


def run_all(folder, method):
    """A script that has all helpers open at once, each with a child that hangs after a few rows."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has it ignored in the background
    with ExitStack() as stack:
        streams = []
        for helper in HELPERS:
            streams.append(stack.enter_context(helper(source_for(helper, folder, at=3, then="hang"), method)))
            assert [next(streams[-1]), next(streams[-1])] == [0, 1]
        labq.should_stop()
        Path(folder, "ready").touch()
        if labq.context().run_dir:
            while not labq.should_stop():
                time.sleep(0.02)
            stack.pop_all()  # left open, for the exit to deal with
        else:
            list(streams[0])


def overfill(folder):
    """A script for a small /dev/shm. It prints how each helper failed."""
    for helper in HELPERS:
        try:
            with helper(source_for(helper, folder, width=1_000_000), "fork") as numbers:
                print(helper.__name__, "gave", next(numbers))
        except labq.errors.MachineFault as error:
            print(helper.__name__, error)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
