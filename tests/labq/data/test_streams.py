import os
import random
import resource
import socket
import subprocess
import sys
import time
from collections import namedtuple

import numpy as np
import pytest
import torch

from labq.data import background, load_samples, worker_info
from labq.errors import BadInput
from tests.lab import is_alive
from tests.labq.helpers import Broken, Source, number_of, rows, shared_memory
from tests.waiting import wait_until

Pair = namedtuple("Pair", "left right")


def test_the_helpers_are_there_after_a_bare_import_and_those_without_tensors_need_no_torch():
    code = """if True:
        import sys, labq
        assert labq.errors.BadInput and not hasattr(labq.data, "absent")
        assert list(labq.data.rebatch(labq.data.background(iter, [[1], [2, 3]]), 2)) == [[1, 2], [3]]
        labq.data.load_samples, labq.data.RotatingCache, labq.parallel.Routine
        assert not {"torch", "numpy"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("side", [3, 200])
def test_tensors_of_any_kind_stay_valid_after_the_child_has_left(side):
    square = torch.randn(side, side)
    tensors = [square, square.T, square[::2, 1], square.bfloat16(), square > 0, square[0, 0], square[:0]]
    tensors += [torch.complex(square, square).conj(), square[:1].expand(side, side), square.to_sparse()]
    item = {"tensors": tensors, "pair": Pair(square.numpy().T, "text"), "leaf": square.clone().requires_grad_()}
    stream = background(iter, [item])
    wait_until(lambda: not is_alive(stream.pids[0]), "the child to leave")
    (got,) = stream
    torch.testing.assert_close(got["tensors"], tensors, rtol=0, atol=0)
    assert (got["pair"].left == square.numpy().T).all() and got["pair"].right == "text"
    assert got["leaf"].requires_grad and got["leaf"].is_leaf
    assert got["tensors"][0].zero_().sum() == 0 != got["tensors"][1].abs().sum()


def test_a_generator_may_reuse_its_tensor():
    def refill():
        tensor = torch.empty(20_000)
        for number in range(5):
            yield tensor.fill_(number)

    assert [number_of(tensor) for tensor in list(background(refill))] == [0, 1, 2, 3, 4]


def test_kept_items_hold_shared_memory_but_no_descriptors_and_free_it_when_dropped():
    before, limits = shared_memory(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 20, limits[1]))
    try:
        kept = list(background(lambda: (torch.ones(10_000) for _ in range(200))))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(shared_memory() - before) == len(kept) == 200
    del kept
    assert not shared_memory() - before


def test_a_deep_queue_of_small_items_keeps_its_order():
    assert list(background(range, 2000, depth=10_000)) == list(range(2000))


def test_a_default_socket_timeout_changes_nothing():
    socket.setdefaulttimeout(0)
    try:
        assert len(list(load_samples([torch.ones(100_000)] * 20))) == 20
    finally:
        socket.setdefaulttimeout(None)


def test_workers_know_their_place_and_draw_their_own_repeatable_numbers():
    def draw():
        yield worker_info()[:2], random.random(), np.random.rand(), torch.rand(()).item()

    def run(**options):
        return sorted(background(draw, workers=2, **options))

    first, second = run(seed=1)
    assert (first[0], second[0]) == ((0, 2), (1, 2)) and not set(first) & set(second)
    assert run(seed=1) == [first, second] and not set(run(seed=2)[0][1:]) & {*first, *second}
    torch.manual_seed(0)
    epochs = run(), run()
    torch.manual_seed(0)
    assert run() == epochs[0] != epochs[1]


def test_a_dropped_stream_ends_its_child_whose_finally_block_runs(tmp_path):
    def tidy():
        try:
            yield os.getpid()
            time.sleep(600)
        finally:
            (tmp_path / "tidied").touch()

    for pid in background(tidy):
        assert is_alive(pid)
        break
    assert not is_alive(pid) and (tmp_path / "tidied").exists()


def test_a_child_can_compute_after_its_parent_has_used_threads_and_can_have_a_dataloader():
    def batches():
        for batch in torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1):
            yield (torch.ones(500_000) * batch[1]).mean().item()

    torch.ones(500_000).exp()
    assert list(background(batches)) == [1, 3]


def test_a_script_without_a_main_guard_fails_under_spawn_rather_than_hang_on_a_large_argument(local):
    local.write("script.py", "import labq\nlist(labq.data.background(iter, bytes(9_000_000), start_method='spawn'))")
    script = local.spawn("python", "script.py")
    assert script.wait(60) == 1
    assert "if __name__ == '__main__'" in script.log.read_text()


def test_samples_come_as_they_complete_and_none_waits_behind_a_slow_one(tmp_path):
    with load_samples(Source(tmp_path, at=0, then="hang"), range(30), workers=2) as stream:
        got = [next(stream) for _ in range(29)]
    assert [(index, number_of(sample)) for index, sample in got] == [(each, each) for each in range(1, 30)]


def test_a_bad_sample_is_skipped_and_logged_or_raised_with_its_index(tmp_path, caplog):
    source = Source(tmp_path, at=2, then="raise")
    assert sorted(index for index, _ in load_samples(source, [3, 2, 1, 3], errors="skip")) == [1, 3, 3]
    assert "skipped sample 2: tests.labq.helpers.Broken: at 2" in caplog.text
    with pytest.raises(Broken) as caught:
        list(load_samples(source, range(5)))
    assert "in sample 2 of load_samples" in str(caught.value.__cause__)


def test_indices_may_be_any_keys_or_none_at_all():
    assert dict(load_samples({"a": 1, ("b", 2): None}, ["a", ("b", 2)])) == {"a": 1, ("b", 2): None}
    assert list(load_samples([])) == []
    assert len(dict(load_samples(range(3000), depth=1000))) == 3000


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: background(rows(None)), "without calling it"),
        (lambda: background(range, 3, depth=0), "depth is 0"),
        (lambda: background(range, 3, workers=1.5), "workers is 1.5"),
        (lambda: background(time.sleep, 0), "must yield"),
        (lambda: background(iter, [lambda: 0]), r"an item of background\(iter\) cannot be pickled"),
        (lambda: load_samples([1], errors="ignore"), "'raise' or 'skip'"),
        (lambda: load_samples(iter([1])), r"no \[index\]"),
    ],
)
def test_bad_input_is_named(call, text):
    with pytest.raises(BadInput, match=text):
        list(call())
