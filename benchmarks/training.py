"""The Trainer's step rate against a plain DDP loop's, and the cost of a call of `labq.log`."""

from __future__ import annotations

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import labq

RANKS, BATCH = 2, 128
ROUNDS = 25
CASES = {"small": (64, 150), "medium": (512, 50)}  # the network's width, and the steps of a round

LOG_CALLS = """
import json, os, statistics, time, labq
def cost(call):
    rounds = []
    for _ in range(10):
        began = time.perf_counter()
        for step in range(2000):
            call(step=step, loss=0.123456789, accuracy=0.87654321, lr=1e-3)
        rounds.append((time.perf_counter() - began) / 2000 * 1e6)
    return statistics.median(rounds)
with open("plain.jsonl", "w") as file:
    print(cost(lambda **values: print(json.dumps(values), file=file, flush=True)), cost(labq.log))
"""


class Network(labq.Trainer):
    """Its time runs from the start of the epoch to its end, which leaves out set-up and the epoch's checkpoint."""

    batch_size = BATCH
    width = 0
    steps = 0

    def make_datasets(self) -> dict[str, Any]:
        samples = self.steps * BATCH
        return {"train": TensorDataset(torch.randn(samples, 64), torch.randint(10, (samples,)))}

    def make_model(self) -> nn.Module:
        width = self.width
        return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.Adam(model.parameters())

    def step(self, model: nn.Module, batch: Any) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def on_epoch_start(self) -> None:
        torch.distributed.barrier()
        self.began = time.perf_counter()

    def on_epoch_end(self, metrics: dict[str, float]) -> None:
        self.seconds = time.perf_counter() - self.began


def trainer_seconds(parts: Network) -> float:
    with tempfile.TemporaryDirectory() as parts.out, contextlib.redirect_stdout(io.StringIO()):
        parts.fit()
    return parts.seconds


def plain_seconds(parts: Network) -> float:
    """The loop of torch's DDP tutorial, which does not even keep its loss."""
    dataset = parts.make_datasets()["train"]
    model = DistributedDataParallel(parts.make_model())
    optimizer = parts.make_optimizer(model)
    loader = DataLoader(dataset, BATCH // RANKS, sampler=DistributedSampler(dataset))
    torch.distributed.barrier()
    began = time.perf_counter()
    for inputs, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return time.perf_counter() - began


def measure(_: object) -> dict[str, list[tuple[float, float]]]:
    """Seconds per step of both loops, in rounds. They take turns at going first, and the first round only warms up."""
    rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in CASES}
    for name, (width, steps) in CASES.items():
        for number in range(ROUNDS + 1):
            loops = [plain_seconds, trainer_seconds][:: 1 if number % 2 else -1]
            seconds = {loop: loop(Network(width=width, steps=steps)) / steps for loop in loops}
            if number:
                rounds[name].append((seconds[plain_seconds], seconds[trainer_seconds]))
    return rounds


def log_costs(track: dict[str, object]) -> tuple[float, float]:
    """Microseconds for a flushed line of JSON, and for `labq.log`, in a process that is set up as a job's is."""
    with tempfile.TemporaryDirectory() as folder:
        context = Path(folder, "context.json")
        context.write_text(json.dumps({"job_dir": folder, "logged": f"{folder}/metrics.jsonl", "track": track}))
        env = {**os.environ, "LABQ_CONTEXT": str(context)}
        plain, ours = subprocess.check_output([sys.executable, "-c", LOG_CALLS], cwd=folder, env=env).split()
    return float(plain), float(ours)


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name, rounds in labq.dist.run_group(measure, range(RANKS))[0].items():
        low, middle, high = statistics.quantiles([plain / ours for plain, ours in rounds], n=4)
        step_ms = statistics.median(plain for plain, _ in rounds) * 1e3
        print(
            f"Trainer, {name} network, {RANKS} gloo ranks: {middle:.3f} of a plain DDP loop's step rate "
            f"(quartiles {low:.3f} to {high:.3f}; a plain step takes {step_ms:.1f} ms)"
        )
    for name, track in {"no tracker": {}, "TensorBoard": {"tensorboard": True}}.items():
        plain, ours = log_costs(dict(track))
        print(f"labq.log of 3 numbers, {name}: {ours:.1f} µs a call, {ours / plain:.1f} times a flushed line of JSON")


if __name__ == "__main__":
    main()
