"""Tell triangles, squares and discs apart, from renders that a `RotatingCache` keeps fresh and a `Prefetcher` moves."""

import math
import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader

import labq

SIDE, OVERSAMPLING = 24, 4
CORNERS = (3, 4, 32)
MEAN, STD = 0.3, 0.25


def render(index: int) -> tuple[torch.Tensor, int]:
    """Stands for a costly simulator: a random polygon, as a float image with its channels last."""
    label = index % len(CORNERS)
    axis = torch.linspace(-1, 1, SIDE * OVERSAMPLING)
    points = torch.cartesian_prod(axis, axis) - (torch.rand(2) - 0.5) * 0.4
    angles = (torch.arange(CORNERS[label]) / CORNERS[label] + torch.rand(())) * 2 * math.pi
    is_inside = (points @ torch.stack([angles.cos(), angles.sin()])).amax(dim=1) < 0.35 + 0.2 * torch.rand(())
    cover = is_inside.float().view(SIDE, OVERSAMPLING, SIDE, OVERSAMPLING).mean(dim=(1, 3))[..., None]
    return cover * (0.6 + 0.4 * torch.rand(3)) + (1 - cover) * 0.3 * torch.rand(SIDE, SIDE, 3), label


def train(epochs: int = 12, seed: int = 1) -> dict[str, float]:
    torch.manual_seed(seed)
    device = labq.context().device
    layers = [
        layer
        for inputs, outputs in [(3, 16), (16, 32), (32, 32)]
        for layer in (nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())
    ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 3 * 3, len(CORNERS))).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def batches(cache: labq.data.RotatingCache) -> labq.data.Prefetcher:
        return labq.data.Prefetcher(DataLoader(cache, 32, shuffle=True), device=device, mean=MEAN, std=STD)

    storage = {"uint8": True, "decode": False, "max_bytes": 10_000_000}  # bytes all the way to the device
    with tempfile.TemporaryDirectory() as scratch:
        held_out = labq.data.RotatingCache(render, 300, f"{scratch}/val", once=True, seed=0, **storage)
        with labq.data.RotatingCache(render, 960, f"{scratch}/train", **storage) as fresh:
            for epoch in range(epochs):
                model.train()
                for images, labels in batches(fresh):
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(model(images), labels).backward()
                    optimizer.step()
                model.eval()
                with torch.no_grad():
                    right = sum((model(images).argmax(dim=1) == labels).sum() for images, labels in batches(held_out))
                accuracy = right.item() / len(held_out)
                print(f"epoch {epoch}  cache {fresh.generation}  accuracy: {accuracy:.1%}")
                labq.log(step=epoch, accuracy=accuracy)
                fresh.rotate()  # if the next cache is not whole yet, this one serves another epoch
    return {"accuracy": accuracy, "caches": fresh.generation}


if __name__ == "__main__":
    print(train())
