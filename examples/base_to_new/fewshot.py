"""What train.py and evaluate.py share: the data, the network, and classification by the nearest prototype."""

import torch
from sklearn.datasets import load_digits, load_wine
from torch import Tensor, nn

# Each dataset's loader, and how many of its classes are base classes. The rest are new.
DATASETS = {"digits": (load_digits, 5), "wine": (load_wine, 2)}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def seed_everything(seed: int) -> None:
    torch.set_num_threads(1)  # no slower at this size, and sums then come out the same on any number of cores
    torch.manual_seed(seed)


def load(name: str) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The base classes' training halves, their held-out halves, and the new classes: a tensor for each class."""
    loader, n_base = DATASETS[name]
    features, labels = loader(return_X_y=True)
    x = torch.tensor(features, dtype=torch.float32)
    classes = [x[torch.tensor(labels == label)] for label in range(labels.max() + 1)]
    train, held_out = [c[::2] for c in classes[:n_base]], [c[1::2] for c in classes[:n_base]]

    seen = torch.cat(train)  # not even the scaling may learn from what is tested
    # Wine's measurements each have their own unit. Pixels share one, and some never vary.
    mean, scale = seen.mean(dim=0), seen.std(dim=0) if name == "wine" else seen.std()

    def scaled(part: list[Tensor]) -> list[Tensor]:
        return [((c - mean) / scale).to(DEVICE) for c in part]

    return scaled(train), scaled(held_out), scaled(classes[n_base:])


class Embedding(nn.Module):
    """The input plus a learnt correction, whose weight is `alpha`."""

    def __init__(self, features: int, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha
        self.net = nn.Sequential(nn.Linear(features, 64), nn.ReLU(), nn.Linear(64, features))

    def forward(self, x: Tensor) -> Tensor:
        return (1 - self.alpha) * x + self.alpha * self.net(x)


def episode(model: Embedding, classes: list[Tensor], shots: int) -> tuple[Tensor, Tensor]:
    """Make prototypes from `shots` random examples of each class. Returns the scores and labels of the rest."""
    shuffled = [model(c[torch.randperm(len(c))]) for c in classes]
    prototypes = torch.stack([c[:shots].mean(dim=0) for c in shuffled])
    queries = torch.cat([c[shots:] for c in shuffled])
    labels = torch.cat([torch.full((len(c) - shots,), label) for label, c in enumerate(classes)])
    return -(queries[:, None] - prototypes).square().sum(dim=2), labels.to(DEVICE)


@torch.no_grad()
def accuracy(model: Embedding, classes: list[Tensor], shots: int, first: int = 0, episodes: int = 100) -> float:
    """The share of right answers, among all `classes`, for examples of those from `first` on."""
    total = 0.0
    for _ in range(episodes):
        scores, labels = episode(model, classes, shots)
        total += (scores.argmax(dim=1) == labels)[labels >= first].float().mean().item()
    return total / episodes
