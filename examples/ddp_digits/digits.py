"""A small convolutional network on handwritten digits, trained by `labq.Trainer`.

    labq train examples/ddp_digits/train.yaml       as a job with two ranks
    python digits.py                                as one process
    torchrun --nproc-per-node 2 digits.py           as two ranks, without a cluster

The data is scikit-learn's copy of Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak
(UCI Machine Learning Repository).
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import labq


class Digits(labq.Trainer):
    epochs = 10
    batch_size = 64
    lr = 1e-2

    def make_datasets(self):
        pixels, digits = load_digits(return_X_y=True)
        images = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8)
        one_split = torch.Generator().manual_seed(0)  # for all seeds
        parts = random_split(TensorDataset(images, torch.tensor(digits)), [1200, 200, 397], one_split)
        return {"train": parts[0], "eval": parts[1], "test": parts[2]}

    def make_model(self):
        return nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 8 * 8, 10))

    def make_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=self.lr)

    def make_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.epochs)

    def step(self, model, batch):
        images, digits = batch
        logits = model(images)
        hits = (logits.argmax(dim=1) == digits).float()
        return nn.functional.cross_entropy(logits, digits), {"accuracy": hits.mean(), "hits": hits, "digits": digits}

    def on_outputs(self, split, outputs):
        return {"worst_recall": min(outputs["hits"][outputs["digits"] == digit].mean() for digit in range(10))}


if __name__ == "__main__":
    Digits(out="runs/ddp_digits").fit()
