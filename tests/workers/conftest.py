import importlib

import pytest

from tests.broker.conftest import ledger, private_redis  # noqa: F401
from tests.nvml.machine import Machine
from tests.workers.bench import bench, either_start  # noqa: F401
from tests.workers.mirrors import hosts  # noqa: F401
from workers import gpus


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Three cards of the NVML stand-in, for this process."""
    stand_in = importlib.reload(importlib.import_module("tests.nvml.pynvml"))  # the bindings cache the library
    monkeypatch.setattr(gpus, "pynvml", stand_in.real)
    monkeypatch.setenv("LABQ_TEST_NVML", str(tmp_path / "nvml.json"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Machine(tmp_path / "nvml.json", cards=3)
