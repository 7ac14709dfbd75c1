"""Import torch, build a small model with Adam, and train it for 0.2 s."""

import sys
import time

import torch
from torch import nn

torch.manual_seed(int(sys.argv[1]))
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters())
inputs, labels = torch.randn(256, 64), torch.randint(10, (256,))
began = time.monotonic()
while time.monotonic() - began < 0.2:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
print("loss:", loss.item())
