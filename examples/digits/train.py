"""Train a small network on handwritten digits, and print its accuracy on a quarter that is held out.

The data is scikit-learn's copy of Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak
(UCI Machine Learning Repository).
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=1e-2, help="learning rate")
    parser.add_argument("--width", type=int, default=128, help="hidden units")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)  # no slower at this size, and sums then come out the same on any number of cores
    torch.manual_seed(args.seed)

    pixels, digits = load_digits(return_X_y=True)
    x = torch.tensor(pixels / 16, dtype=torch.float32, device=device)
    y = torch.tensor(digits, device=device)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))  # one split for all seeds
    test, train = order[: len(y) // 4], order[len(y) // 4 :]

    model = nn.Sequential(nn.Linear(64, args.width), nn.ReLU(), nn.Linear(args.width, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    for epoch in range(1, args.epochs + 1):
        total = 0.0
        for batch in train[torch.randperm(len(train))].split(64):
            loss = nn.functional.cross_entropy(model(x[batch]), y[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        print(f"epoch {epoch}  loss: {total / len(train):.4f}")

    with torch.no_grad():
        accuracy = (model(x[test]).argmax(dim=1) == y[test]).float().mean().item()
    print(f"accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
