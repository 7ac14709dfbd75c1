"""`rebatch` and `Prefetcher`."""

import multiprocessing
import os
import queue
import signal
import threading
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from labq.data import Prefetcher, rebatch
from labq.errors import BadInput, JobFailed
from labq.parallel import ChildDied
from tests.waiting import wait_until

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Pair = namedtuple("Pair", "left right")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def pieces(sizes):
    for ids in torch.arange(sum(sizes)).split(sizes):
        names = [f"n{each}" for each in ids.tolist()]
        yield {"id": ids, "more": (ids.numpy()[:, None] * [1, 2], names), "text": np.array(names)}
        yield None


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=8), st.integers(1, 9), st.integers(0, 25), st.booleans())
def test_rebatch_gives_each_row_once_and_whole_in_even_batches(sizes, size, buffer, drop_last):
    batches = list(rebatch(pieces(sizes), size, shuffle_buffer=buffer, seed=0, drop_last=drop_last))
    full, rest = divmod(sum(sizes), size)
    assert [len(batch["id"]) for batch in batches] == [size] * full + [rest] * bool(rest and not drop_last)
    ids = [each for batch in batches for each in batch["id"].tolist()]
    assert len(set(ids)) == len(ids) and set(ids) <= set(range(sum(sizes)))
    assert buffer or ids == list(range(len(ids)))
    for batch in batches:
        assert batch["more"][0][:, 1].tolist() == (batch["id"] * 2).tolist()
        assert batch["more"][1] == list(batch["text"]) == [f"n{each}" for each in batch["id"].tolist()]


def test_a_shuffle_follows_its_seed_and_reaches_no_further_than_its_buffer():
    def order(seed):
        return torch.cat(list(rebatch(torch.arange(500).split(7), 10, shuffle_buffer=50, seed=seed))).tolist()

    assert order(1) == order(1) != order(2)
    assert 30 < max(row - place for place, row in enumerate(order(1))) < 50


def test_rebatch_copies_from_a_source_that_reuses_its_tensor():
    tensor = torch.zeros(1)
    assert next(rebatch((tensor.fill_(each) for each in range(3)), 3)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("stream", "text"),
    [
        ([{"x": torch.ones(3), "y": torch.ones(2)}], r"piece\['x'\] has 3, piece\['y'\] has 2"),
        ([{"x": [1]}, {"y": [1]}], r"piece\['x'\] is missing"),
        ([torch.ones(1).long(), torch.ones(1)], "is torch.float32 .* but was torch.int64"),
        ([{"x": [1], "y": 2}], r"piece\['y'\] is a single int"),
    ],
)
def test_a_piece_that_does_not_fit_is_named(stream, text):
    with pytest.raises(BadInput, match=text):
        list(rebatch(stream, 4))


def test_a_queue_is_read_until_a_none_or_a_silence():
    trajectories = queue.Queue()
    for piece in ([1, 2], [3], None):
        trajectories.put(piece)
    assert list(rebatch(trajectories, 2)) == [[1, 2], [3]]
    with pytest.raises(TimeoutError, match="nothing came"):
        list(rebatch(trajectories, 2, timeout_s=0.01))


@pytest.mark.parametrize("kind", [threading.Thread, multiprocessing.Process])
def test_a_queue_ends_when_its_producers_have_left(kind):
    trajectories = multiprocessing.Queue() if kind is multiprocessing.Process else queue.Queue()
    producers = [kind(target=trajectories.put, args=(np.ones(3),)) for _ in range(2)]
    for producer in producers:
        producer.start()
    assert list(map(len, rebatch(trajectories, 4, producers=producers))) == [4, 2]


def test_a_producer_killed_in_mid_message_raises():
    trajectories = multiprocessing.Queue()
    (producer := multiprocessing.Process(target=trajectories.put, args=(np.ones(1_000_000),))).start()
    wait_until(lambda: not trajectories.empty(), "the message to begin")
    os.kill(producer.pid, signal.SIGKILL)
    producer.join()
    with pytest.raises(ChildDied, match="killed by signal 9"):
        list(rebatch(trajectories, 4, producers=[producer]))


def test_tensors_whose_sender_has_left_are_named_as_the_cause():
    trajectories = multiprocessing.Queue()
    (producer := multiprocessing.Process(target=trajectories.put, args=(torch.ones(3),))).start()
    producer.join()
    with pytest.raises(JobFailed, match="its producer left before it was read"):
        list(rebatch(trajectories, 4, producers=[producer]))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def device(request):
    return request.param


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_images_are_normalised_and_channels_first_with_the_same_values_on_any_device(device, dtype, order):
    images = pixels(2, 3, 16, 20)
    given = [images.permute(order).contiguous()]
    (got,), (on_cpu,) = (Prefetcher(given, device=each, mean=MEAN, std=STD, dtype=dtype) for each in (device, "cpu"))
    expected = (images / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    torch.testing.assert_close(got.cpu(), expected.to(dtype))
    assert got.device.type == device and got.is_contiguous() and torch.equal(got.cpu(), on_cpu)


@dataclass(frozen=True)
class Sample:
    image: object
    rest: object


def test_nesting_is_kept_and_only_images_change(device):
    rest = {"pair": Pair(np.arange(3)[::-1], ["a", None]), "mask": pixels(2, 4, 4), "voxels": pixels(2, 5, 5, 5)}
    batches = Prefetcher([Sample(pixels(2, 4, 4, 1), rest)], device=device, images=["image"])
    (got,), (again,) = batches, batches
    assert len(batches) == 1 and torch.equal(got.image, again.image)
    assert torch.equal(got.image.cpu(), pixels(2, 1, 4, 4) / 255)
    assert got.rest["pair"].left.tolist() == [2, 1, 0] and got.rest["pair"].right == ["a", None]
    for name in ("mask", "voxels"):
        torch.testing.assert_close(got.rest[name], rest[name].to(device))


def test_the_source_is_one_batch_ahead_and_may_reuse_its_tensor(device):
    tensor, asked = torch.zeros(100_000, pin_memory=device == "cuda"), []
    source = (asked.append(each) or tensor.fill_(each) for each in range(5))
    got = [(len(asked), batch) for batch in Prefetcher(source, device=device)]
    assert [(ahead, batch.mean().item()) for ahead, batch in got] == [(2, 0), (3, 1), (4, 2), (5, 3), (5, 4)]


def test_a_layout_settles_a_shape_that_could_be_either():
    images = pixels(1, 3, 5, 3)
    assert next(iter(Prefetcher([images], device="cpu"))).shape == (1, 3, 3, 5)
    assert next(iter(Prefetcher([images], device="cpu", layout="NCHW"))).shape == (1, 3, 5, 3)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"mean": MEAN}, r"batch\['x'\] has shape \(2, 8, 8, 4\), which is not NHWC or NCHW with 3 channels"),
        ({"mean": MEAN, "std": (1, 2)}, "one per channel"),
        ({"std": 0}, "std > 0"),
        ({"dtype": torch.int32}, "dtype is torch.int32"),
        ({"device": "cuda:99"}, "torch sees"),
    ],
)
def test_bad_input_to_a_prefetcher_is_named(options, text):
    with pytest.raises(BadInput, match=text):
        list(Prefetcher([{"x": pixels(2, 8, 8, 4)}], **options))


@pytest.mark.gpu
@needs_gpu
def test_a_batch_is_not_overwritten_while_slow_kernels_still_read_it():
    """Without `record_stream`, each freed batch's memory goes to a later copy before its sum has run."""
    sums = []
    for batch in Prefetcher((torch.full((1 << 22,), each) for each in range(30)), device="cuda"):
        torch.cuda._sleep(50_000_000)
        sums.append(batch.sum())
        del batch
    assert [each.item() for each in sums] == [each << 22 for each in range(30)]
