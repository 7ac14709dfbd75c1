"""Trainers on the handwritten digits, for the tests and for the processes that they start."""

import multiprocessing
import os
import random
import signal

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import labq


def save_digits(path):
    """So that only one process pays for importing scikit-learn."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    torch.save((torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)), path)
    return str(path)


class Digits(labq.Trainer):
    data: str
    epochs = 2
    batch_size = 48
    lr = 0.3
    sizes = (385, 50, 201)  # an epoch has 9 steps, and its last batch has one sample

    def make_datasets(self):
        pixels, labels = torch.load(self.data)
        parts = torch.arange(sum(self.sizes)).split(list(self.sizes))
        return {
            split: TensorDataset(pixels[part], labels[part], part)
            for split, part in zip(("train", "eval", "test"), parts, strict=True)
        }

    def make_model(self):
        self.seen = {}  # the samples that this rank trained on, by epoch
        return nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))

    def make_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=self.lr, momentum=0.5)

    def step(self, model, batch):
        pixels, labels, index = batch
        logits = model(pixels)
        self.dtype = logits.dtype
        if model.training:
            self.seen.setdefault(self.epoch, []).extend(index.tolist())
        hit = logits.argmax(1) == labels
        return nn.functional.cross_entropy(logits, labels), {"accuracy": hit.float().mean(), "hit": hit, "index": index}

    def on_outputs(self, split, outputs):
        self.evaluated = outputs["index"].tolist()
        return {"hits": outputs["hit"].sum()}


class Noise(Dataset):
    def __init__(self, clean):
        self.clean = clean

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        pixels, *rest = self.clean[index]
        return pixels + 0.05 * (torch.randn(64) + random.random() + np.random.rand()), *rest


class Interruptible(Digits):
    """Its last rank signals itself, once, when a file in `out` says at which step."""

    def step(self, model, batch):
        order = os.path.join(
            self.out or self.context.out, f"{'train' if model.training else 'eval'}-{self.global_step}"
        )
        if os.path.exists(order):
            # Rank 0 may still be writing the checkpoint of the step before. Evaluation has no lockstep,
            # so there it could see the order at two batches, and wait for ever at the second barrier.
            if self.context.world_size > 1 and model.training:
                torch.distributed.barrier()
            if self.context.rank == self.context.world_size - 1:
                with open(order) as file:
                    name = file.read()
                os.remove(order)
                os.kill(os.getpid(), signal.Signals[name])
        return super().step(model, batch)


class Noisy(Interruptible):
    """Everything that a checkpoint could forget has a bearing on its weights."""

    epochs = 3
    sizes = (390, 50, 201)
    scheduler_interval = "step"
    lr = 0.01
    boost = 1.0

    def make_datasets(self):
        return {split: Noise(dataset) for split, dataset in super().make_datasets().items()}

    def make_model(self):
        return nn.Sequential(nn.BatchNorm1d(64), nn.Dropout(0.2), super().make_model())

    def make_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=self.lr)

    def make_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 30))

    def on_epoch_start(self):
        self.boost *= 1.1
        self.shift = random.random() / 10

    def step(self, model, batch):
        return super().step(model, (batch[0] * self.boost + getattr(self, "shift", 0) * model.training, *batch[1:]))

    def extra_state(self):
        return {"boost": self.boost}

    def load_extra_state(self, state):
        self.boost = state["boost"]


def fit(trainer):
    if multiprocessing.parent_process():  # a rank would hand its start method on, and loader workers import slowly
        multiprocessing.set_start_method("fork", force=True)
    metrics = trainer.fit()
    return {
        "metrics": metrics,
        "weights": trainer.model.state_dict(),
        "seen": trainer.seen,
        "evaluated": getattr(trainer, "evaluated", None),
    }


def fit_each(trainers):
    return [fit(trainer) for trainer in trainers]
