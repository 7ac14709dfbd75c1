"""Train a small network on labels of which some are wrong, and print its accuracy after each epoch.

The methods are plain cross-entropy, mixup (Zhang et al., 2018) and generalized cross-entropy (Zhang and Sabuncu, 2018).
The datasets are scikit-learn's copies from the UCI Machine Learning Repository: handwritten digits (E. Alpaydin and
C. Kaynak), wine (M. Forina et al.) and Wisconsin breast cancer (W. Wolberg, W. Street and O. Mangasarian).
"""

import argparse

import torch
from sklearn import datasets
from torch import nn

DATASETS = {"digits": datasets.load_digits, "wine": datasets.load_wine, "cancer": datasets.load_breast_cancer}


def cross_entropy(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def mixup(model, x, y):
    share, other = torch.rand(()), torch.randperm(len(y))  # Beta(1, 1)
    logits = model(share * x + (1 - share) * x[other])
    return share * nn.functional.cross_entropy(logits, y) + (1 - share) * nn.functional.cross_entropy(logits, y[other])


def generalized_cross_entropy(model, x, y, q=0.7):
    log_p = -nn.functional.cross_entropy(model(x), y, reduction="none")
    return ((1 - (q * log_p).exp()) / q).mean()


LOSSES = {"ce": cross_entropy, "mixup": mixup, "gce": generalized_cross_entropy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=LOSSES, default="ce")
    parser.add_argument("--dataset", choices=DATASETS, default="digits")
    parser.add_argument("--lr", type=float, default=1e-2, help="learning rate")
    parser.add_argument("--noise", type=float, default=0.3, help="the share of training labels that are made wrong")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1, help="of the split, the wrong labels and the training")
    args = parser.parse_args()

    torch.set_num_threads(1)  # no slower at this size, and sums then come out the same on any number of cores
    torch.manual_seed(args.seed)

    features, labels = DATASETS[args.dataset](return_X_y=True)
    x, y = torch.tensor(features, dtype=torch.float32), torch.tensor(labels)
    train, val, test = torch.randperm(len(y)).tensor_split([len(y) // 2, len(y) * 3 // 4])
    spread = x[train].std(dim=0)
    x = (x - x[train].mean(dim=0)) / torch.where(spread > 0, spread, 1)
    n_classes, wrong = int(y.max()) + 1, train[: round(args.noise * len(train))]
    y[wrong] = (y[wrong] + torch.randint(1, n_classes, wrong.shape)) % n_classes

    model = nn.Sequential(nn.Linear(x.shape[1], 128), nn.ReLU(), nn.Linear(128, n_classes))
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    for epoch in range(1, args.epochs + 1):
        for batch in train[torch.randperm(len(train))].tensor_split(5):
            optimizer.zero_grad()
            LOSSES[args.method](model, x[batch], y[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            is_right = (model(x).argmax(dim=1) == y).float()
        print(f"epoch {epoch}  val acc: {is_right[val].mean():.2%}  test acc: {is_right[test].mean():.2%}")


if __name__ == "__main__":
    main()
