"""The in-job helpers against their peers, in rounds that take turns. The Prefetcher's part needs a GPU."""

from __future__ import annotations

import os
import signal
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import count, repeat
from typing import Any

import gymnasium
import torch
from torch import nn

from labq.data import Prefetcher, background
from labq.parallel import ChildDied, Collector, TensorChannel

ROUNDS = 5
SHAPE = (64, 16_384)  # 4 MiB of float32
BATCHES = 300
WARM_UP = 3  # items
GPU_STEPS = 50
TRANSITIONS, REQUESTS = 1024, 4


def report(what: str, form: str, values: Iterable[float]) -> None:
    low, *_, high = values = sorted(values)
    print(f"{what}: {form.format(statistics.median(values))} ({form.format(low)} to {form.format(high)})", flush=True)


def seconds_each(items: Iterable[Any], use: Callable[[Any], object], number: int) -> float:
    source = iter(items)
    for done in range(number + WARM_UP):
        if done == WARM_UP:
            began = time.perf_counter()
        use(next(source))
    return (time.perf_counter() - began) / number


# Both writers copy each batch once, from private into shared memory, and both readers read all of it.


def write_channel(channel: TensorChannel) -> None:
    batch = torch.rand(SHAPE)
    while True:
        channel.put({"x": batch})


def write_queue(queue: Any, done: Any) -> None:
    batch = torch.rand(SHAPE)
    for _ in range(BATCHES + WARM_UP):
        storage = torch.UntypedStorage._new_shared(batch.nbytes)  # as a DataLoader's workers do, to save a copy
        queue.put(torch.empty(0).set_(storage).view(SHAPE).copy_(batch))
    done.wait()  # its tensors need it alive


def channel_speedup() -> float:
    with TensorChannel({"x": (SHAPE, torch.float32)}) as channel:
        ours = seconds_each(channel.start(write_channel), lambda batch: batch["x"].sum(), BATCHES)
    queue, done = torch.multiprocessing.Queue(2), torch.multiprocessing.Event()
    writer = torch.multiprocessing.Process(target=write_queue, args=(queue, done), daemon=True)
    writer.start()
    theirs = seconds_each(iter(queue.get, None), torch.sum, BATCHES)
    done.set()
    writer.join()
    return theirs / ours


def work(step_s: float, _: object = None) -> None:
    end = time.thread_time() + step_s
    while time.thread_time() < end:
        pass


def load(step_s: float) -> Iterator[torch.Tensor]:
    batch = torch.rand(SHAPE)
    while True:
        work(step_s)
        yield batch


def loading_hidden(step_s: float) -> float:
    use, steps = partial(work, step_s), round(1 / step_s)
    serial, alone = seconds_each(load(step_s), use, steps), seconds_each(count(), use, steps)
    with background(load, step_s) as batches:
        return (serial - seconds_each(batches, use, steps)) / (serial - alone)


def act(policy: nn.Module, observations: torch.Tensor) -> torch.Tensor:
    return policy(observations).argmax(dim=1)


def collector_speedup(envs: int) -> float:
    policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
    make = partial(gymnasium.make, "CartPole-v1")
    with Collector(make, policy, act=act, envs=envs, workers=2) as collector:
        collector.collect(TRANSITIONS)
        began = time.perf_counter()
        for _ in range(REQUESTS):
            collector.collect(TRANSITIONS)
        ours = time.perf_counter() - began
    with closing(gymnasium.vector.AsyncVectorEnv([make] * envs)) as vector, torch.no_grad():
        outcomes = [vector.reset()]

        def step(_: object) -> None:
            outcomes.append(vector.step(act(policy, torch.from_numpy(outcomes[-1][0])).numpy()))

        steps = TRANSITIONS * REQUESTS // envs
        return seconds_each(count(), step, steps) * steps / ours


def ms_to_notice_a_kill() -> float:
    with background(time.sleep, 60) as stream, suppress(ChildDied):
        began = time.perf_counter()
        os.kill(stream.pids[0], signal.SIGKILL)
        next(stream)
    return (time.perf_counter() - began) * 1e3


def copying_hidden() -> float:
    """Steps that wait for their loss, on batches of 256 images in ordinary memory. Compute is twice the copy."""
    images, weights = torch.randint(256, (256, 224, 224, 3), dtype=torch.uint8), torch.rand(4096, 4096, device="cuda")

    def plain() -> Iterator[torch.Tensor]:
        while True:
            yield images.cuda().permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format).div_(255)

    def compute(_: object, products: int) -> None:
        for _ in range(products):
            product = weights @ weights
        product[0, 0].item()

    copy_s = seconds_each(plain(), lambda _: torch.cuda.synchronize(), 20)
    step = partial(compute, products=int(2 * copy_s / seconds_each(count(), partial(compute, products=1), 20)) + 1)
    serial, alone = seconds_each(plain(), step, GPU_STEPS), seconds_each(count(), step, GPU_STEPS)
    return (serial - seconds_each(Prefetcher(repeat(images)), step, GPU_STEPS)) / (serial - alone)


def main() -> None:
    torch.set_num_threads(1)
    rounds = range(ROUNDS)
    report("TensorChannel against torch's Queue, 4 MiB batches", "{:.1f}x", (channel_speedup() for _ in rounds))
    for step_ms in (20, 100):
        what = f"background, share of the loading hidden, 4 MiB in {step_ms} ms"
        report(what, "{:.0%}", (loading_hidden(step_ms / 1e3) for _ in rounds))
    for envs in (2, 8):
        what = f"Collector against AsyncVectorEnv, {envs} CartPoles"
        report(what, "{:.1f}x", (collector_speedup(envs) for _ in rounds))
    report("From a child's SIGKILL to the caller's exception", "{:.0f} ms", (ms_to_notice_a_kill() for _ in rounds))
    if torch.cuda.is_available():
        report("Prefetcher, share of the copying hidden", "{:.0%}", (copying_hidden() for _ in rounds))
    else:
        print("Prefetcher: not measured, since there is no GPU")


if __name__ == "__main__":
    main()
