"""The TensorChannel, between real processes."""

import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest
import torch

from labq.errors import BadInput
from labq.parallel import ChildDied, Closed, TensorChannel
from tests.labq.helpers import Broken

FIELDS = {"x": ((4, 3), torch.float32), "y": torch.zeros(6, dtype=torch.int64)}


def batch(number):
    return {"x": torch.full((number % 5, 3), float(number)), "y": np.arange(number % 7)}


def write(channel, batches=50):
    for number in range(batches):
        channel.put(batch(number))
    channel.finish()


@pytest.mark.parametrize("kind", ["start", threading.Thread, multiprocessing.Process])
def test_each_tensor_arrives_with_its_own_number_of_valid_rows(kind):
    with TensorChannel(FIELDS) as channel:
        channel.start(write) if kind == "start" else kind(target=write, args=(channel,)).start()
        got = [{name: each.tolist() for name, each in views.items()} for views in channel]
    assert got == [{name: each.tolist() for name, each in batch(number).items()} for number in range(50)]


def test_a_slot_is_not_written_until_the_reader_is_done():
    with TensorChannel(FIELDS, slots=1) as channel:
        with channel.writing() as slot:
            slot["x"].fill_(7)
            slot.rows = 2
        held = channel.get()
        with pytest.raises(TimeoutError, match="reader did nothing"):
            channel.put(batch(1), timeout_s=0)
        assert held["x"].tolist() == [[7] * 3] * 2
        channel.release()
        channel.put(batch(1), timeout_s=0)
        assert channel.get()["x"].data_ptr() == held["x"].data_ptr()


@pytest.mark.parametrize(("ending", "kind"), [("kill", ChildDied), ("raise", Broken), ("return", Closed)])
def test_a_writer_in_a_process_of_your_own_cannot_leave_unnoticed(ending, kind):
    def writer():
        with channel:
            channel.put(batch(1))
            if ending == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if ending == "raise":
                raise Broken

    with TensorChannel(FIELDS) as channel:
        (process := multiprocessing.Process(target=writer)).start()
        assert len(channel.get()["x"]) == 1
        with pytest.raises(kind):
            channel.get()
    process.join()


@pytest.mark.parametrize(("leave", "kind"), [(TensorChannel.close, Closed), (lambda _: os._exit(1), ChildDied)])
def test_a_writer_does_not_wait_for_a_reader_that_has_left(leave, kind):
    with TensorChannel(FIELDS) as channel:
        (process := multiprocessing.Process(target=lambda: channel.get() and leave(channel))).start()
        with pytest.raises(kind):
            write(channel)
    process.join()


def test_misuse_of_a_channel_is_named_and_costs_no_slot():
    with pytest.raises(BadInput, match="field 'x' is"):
        TensorChannel({"x": (4, 3)})
    with TensorChannel(FIELDS, slots=1) as channel:
        for change, text in [
            ({"x": torch.ones(5, 3)}, r"shape \(5, 3\), but .* shape \(4, 3\)"),
            ({"y": torch.ones(2)}, "torch.float32 .* takes torch.int64"),
            ({"z": torch.ones(2)}, r"takes a dict of \['x', 'y'\]"),
        ]:
            with pytest.raises(BadInput, match=text):
                channel.put(batch(1) | change)
        with pytest.raises(BadInput, match="only 4 rows"), channel.writing() as slot:
            slot.rows = 5
        with pytest.raises(BadInput, match="was replaced"), channel.writing() as slot:
            slot["x"] = torch.ones(4, 3)
        channel.put(batch(1), timeout_s=0)
        with pytest.raises(BadInput, match="already this TensorChannel's writer"):
            list(channel.start(write))
