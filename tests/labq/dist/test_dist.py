import copy
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import labq
from labq.dist import collectives, gather_dict, reduce_dict, run_group
from labq.errors import BadInput, JobFailed
from tests.lab import is_alive
from tests.labq.ranks import run_ranks


def mixed(rank):
    values = {
        "loss": torch.tensor(1.0 + rank, requires_grad=True),
        "deep": {"count": rank, "rate": rank / 2, 7: torch.tensor([[1, 2], [3, 4]]).t() * rank, "none": {}},
        "half": torch.tensor([60000.0], dtype=torch.float16),
        "hit": torch.tensor([True, rank == 0]),
        "total": 0.5 if rank else 0,
    }
    return dict(reversed(values.items())) if rank == 1 else values


def uneven(rank):
    rows = [2, 0, 3][rank]
    values = {
        "odd": torch.full((rows,), rank % 2 == 0),
        "boxes": {"xy": torch.full((2, rows), rank, dtype=torch.float64).t(), "id": torch.tensor(rank)},
        "soft": torch.full((rows,), rank, dtype=torch.bfloat16),
        "names": [f"r{rank}"] * rows,
        "seen": rows,
    }
    return dict(reversed(values.items())) if rank == 1 else values


def refusal(function, values):
    with pytest.raises(BadInput) as caught:
        function(values)
    return str(caught.value)


def count_collectives(function, values):
    spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in ("all_reduce", "all_gather", "all_gather_object")}
    with mock.patch.multiple(dist, **spies):
        function(values)
    return sum(spy.call_count for spy in spies.values())


def exercise(rank):
    values, rows = mixed(rank), uneven(rank)
    many = {key: torch.ones(2, dtype=torch.float32 if key % 2 else torch.float64) for key in range(50)}
    return {
        "context": (labq.context().rank, labq.context().world_size),
        "mean": reduce_dict(values),
        "sum": reduce_dict(values, "sum"),
        "gathered": gather_dict(rows),
        "inputs": (values, rows),
        "some": gather_dict({"x": torch.tensor([rank])} if rank else {}),
        "calls": [
            count_collectives(function, many)
            for function in (lambda each: reduce_dict(each, check=False), reduce_dict, gather_dict)
        ],
        "refusals": [
            refusal(reduce_dict, {"b" if rank == 2 else "a": 1.0}),
            refusal(reduce_dict, {"a": torch.ones(1 + rank)}),
            refusal(gather_dict, {"a": torch.ones(2, 1 + rank)}),
        ],
    }


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(exercise, range(3))


def same(left, right):
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    if isinstance(left, torch.Tensor):
        return left.dtype == right.dtype and torch.equal(left, right)
    return left == right


def test_results_come_back_by_rank(ranks):
    assert [each["context"] for each in ranks] == [(0, 3), (1, 3), (2, 3)]


def test_every_rank_gets_the_mean_whatever_its_order_of_keys(ranks):
    expected = {
        "loss": torch.tensor(2.0),
        "deep": {"count": 1.0, "rate": 0.5, 7: torch.tensor([[1, 3], [2, 4]], dtype=torch.float64), "none": {}},
        "half": torch.tensor([60000.0], dtype=torch.float16),
        "hit": torch.tensor([1, 1 / 3], dtype=torch.float64),
        "total": 1 / 3,
    }
    for rank, each in enumerate(ranks):
        assert same(each["mean"], expected)
        assert list(each["mean"]) == list(mixed(rank))


def test_a_sum_keeps_whole_numbers_whole(ranks):
    for total in (each["sum"] for each in ranks):
        assert same(total["deep"], {"count": 3, "rate": 1.5, 7: torch.tensor([[3, 9], [6, 12]]), "none": {}})
        assert type(total["deep"]["count"]) is int
        assert same(total["hit"], torch.tensor([3, 1]))


def test_tensors_of_uneven_length_are_gathered_in_the_order_of_ranks(ranks):
    column = torch.tensor([0, 0, 2, 2, 2])
    expected = {
        "odd": torch.ones(5, dtype=torch.bool),
        "boxes": {"xy": torch.stack([column, column], 1).double(), "id": torch.tensor([0, 1, 2])},
        "soft": column.bfloat16(),
        "names": ["r0", "r0", "r2", "r2", "r2"],
        "seen": [2, 0, 3],
    }
    assert all(same(each["gathered"], expected) for each in ranks)
    assert all(same(each["some"], {"x": torch.tensor([1, 2])}) for each in ranks)


def test_inputs_are_left_alone(ranks):
    for rank, each in enumerate(ranks):
        assert same(each["inputs"][0], mixed(rank)) and same(each["inputs"][1], uneven(rank))


def test_fifty_keys_of_two_dtypes_take_a_collective_per_dtype(ranks):
    assert ranks[0]["calls"] == [2, 3, 2]


def test_ranks_whose_dicts_differ_all_say_where(ranks):
    for keys, shape, rows in (each["refusals"] for each in ranks):
        assert "['a']" in keys and "missing on rank 2" in keys
        assert "[1] on rank 0" in shape and "[2] on rank 1" in shape
        assert "rows of [2] on rank 1" in rows


def test_without_a_group_the_results_are_copies():
    values = {"a": {"x": torch.tensor([1.0, 2.0])}, "n": 3}
    before = copy.deepcopy(values)
    reduced, gathered = reduce_dict(values, "sum"), gather_dict(values)
    assert same(reduced, values) and same(gathered, {**values, "n": [3]})
    reduced["a"]["x"].zero_()
    gathered["a"]["x"].zero_()
    assert same(values, before)
    assert reduce_dict({}) == gather_dict({}) == {}


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: reduce_dict({"a": 1}, "max"), "Use 'mean' or 'sum'"),
        (lambda: reduce_dict({"a": {"b": "x"}}), r"\['a'\]\['b'\] is a str"),
        (lambda: gather_dict(torch.ones(1)), "expected a dict"),
        (lambda: run_group(print, []), "one for each rank"),
        (lambda: run_group(lambda _: 0, [1]), "cannot be pickled"),
    ],
)
def test_bad_arguments_are_explained(call, text):
    with pytest.raises(BadInput, match=text):
        call()


def fail_on_rank_one(given):
    how, folder = given
    (folder / str(os.getpid())).touch()
    dist.barrier()
    if dist.get_rank() == 1:
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ZeroDivisionError("the true cause")
    dist.barrier()  # fails too, as a bystander
    time.sleep(600)


@pytest.mark.parametrize(
    ("how", "kind", "text"), [("raise", ZeroDivisionError, "true cause"), ("kill", JobFailed, "rank 1 was killed")]
)
def test_the_first_failure_is_raised_and_no_rank_is_left(tmp_path, how, kind, text):
    with pytest.raises(kind, match=text) as caught:
        run_ranks(fail_on_rank_one, [(how, tmp_path)] * 2)
    if how == "raise":
        assert "in rank 1" in str(caught.value.__cause__) and "fail_on_rank_one" in str(caught.value.__cause__)
    assert [is_alive(int(path.name)) for path in tmp_path.iterdir()] == [False, False]


def test_a_group_that_hangs_is_ended_at_its_timeout():
    with pytest.raises(TimeoutError, match="rank 0 did not return"):
        run_ranks(time.sleep, [600], timeout_s=0.2)


def add_up(tensor):
    dist.all_reduce(tensor)
    return tensor.item()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_get_their_own_copy_of_an_input(method):
    one = torch.ones(1)
    assert run_group(add_up, [one, one], start_method=method, timeout_s=150) == [2, 2]
    assert one.item() == 1


def test_a_job_without_ranks_does_not_import_torch():
    code = "import sys, labq\nwith labq.dist.group() as context: print(context.world_size, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 False\n"


@pytest.mark.parametrize(("backends", "device"), [("cuda:nccl", "cuda:1"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_values_travel_on_a_device_that_the_group_serves_when_torch_chose_its_backend(monkeypatch, backends, device):
    """These are what `init_process_group()` with no argument gives on a GPU, in new and in old releases."""
    monkeypatch.setattr(collectives, "_size", lambda: 2)
    monkeypatch.setattr(dist, "get_backend", lambda: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda: backends)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert collectives._wire_device() == torch.device(device)
