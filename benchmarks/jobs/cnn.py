"""Train a small CNN on a GPU from host memory, as a trial in a search does."""

import sys

import torch
from torch import nn

STEPS = 2000

torch.manual_seed(int(sys.argv[1]))
layers = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1600, 10)).cuda()
optimizer = torch.optim.Adam(model.parameters())
images, labels = torch.randn(4096, 1, 28, 28), torch.randint(10, (4096,))
for _ in range(STEPS):
    batch = torch.randint(len(images), (64,))
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images[batch].cuda()), labels[batch].cuda())
    loss.backward()
    optimizer.step()
print("loss:", loss.item())
