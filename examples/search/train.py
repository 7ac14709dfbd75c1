"""Train a small network on shifted, noisy handwritten digits, and print its validation loss after each epoch.

It knows nothing of labq, and uses NumPy alone, so that it starts at once. The data is scikit-learn's copy of Optical
Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository).
"""

import argparse
import itertools
import math
from importlib.util import find_spec
from pathlib import Path

import numpy as np

BATCH = 64
ACTIVATIONS = {  # each with its derivative, in terms of its output
    "relu": (lambda z: np.maximum(z, 0), lambda h: h > 0),
    "tanh": (np.tanh, lambda h: 1 - h * h),
}


def load_digits():
    """From scikit-learn's file: importing the library would take longer than several epochs."""
    table = np.loadtxt(Path(find_spec("sklearn").origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
    table = np.random.default_rng(0).permutation(table)  # one split for all seeds
    return (table[:, :-1] / 16).astype(np.float32), table[:, -1].astype(int)


def distort(pixels, rng, noise):
    padded = np.pad(pixels.reshape(-1, 8, 8), ((0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (8, 8), axis=(1, 2))
    down, right = rng.integers(0, 3, (2, len(pixels)))
    shifted = windows[np.arange(len(pixels)), down, right].reshape(-1, 64)
    return shifted + noise * rng.standard_normal(shifted.shape, dtype=np.float32)


def log_softmax(logits):
    logits = logits - logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=1e-3, help="of AdamW, at the start of its cosine decay")
    parser.add_argument("--weight_decay", type=float, default=1e-2)
    parser.add_argument("--noise", type=float, default=0.1, help="added to the training pixels")
    parser.add_argument("--act", choices=ACTIVATIONS, default="relu")
    parser.add_argument("--width", type=int, default=128, help="hidden units")
    parser.add_argument("--epochs", type=int, default=27)
    parser.add_argument("--samples", type=int, default=12_800, help="in an epoch")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    pixels, digits = load_digits()
    held = len(digits) // 4
    val_x, val_y = distort(np.tile(pixels[:held], (8, 1)), np.random.default_rng(0), 0.2), np.tile(digits[:held], 8)
    rng, (activate, slope) = np.random.default_rng(args.seed), ACTIVATIONS[args.act]
    w1, w2 = (rng.standard_normal((n, m), np.float32) / n**0.5 for n, m in ((64, args.width), (args.width, 10)))
    b1, b2 = np.zeros(args.width, np.float32), np.zeros(10, np.float32)
    weights, steps = [w1, b1, w2, b2], itertools.count(1)
    moments = [(np.zeros_like(each), np.zeros_like(each)) for each in weights]

    for epoch in range(1, args.epochs + 1):
        chosen = rng.integers(held, len(digits), args.samples // BATCH * BATCH)
        inputs, labels = distort(pixels[chosen], rng, args.noise), digits[chosen]
        lr = args.lr * (1 + math.cos(math.pi * (epoch - 1) / args.epochs)) / 2
        for x, y in zip(inputs.reshape(-1, BATCH, 64), labels.reshape(-1, BATCH), strict=True):
            hidden = activate(x @ w1 + b1)
            error = np.exp(log_softmax(hidden @ w2 + b2))
            error[np.arange(BATCH), y] -= 1
            back = error @ w2.T * slope(hidden)
            gradients, step = (x.T @ back, back.sum(0), hidden.T @ error, error.sum(0)), next(steps)
            rate = lr * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
            for weight, gradient, (mean, square) in zip(weights, gradients, moments, strict=True):
                mean += 0.1 * (gradient - mean)
                square += 0.001 * (gradient * gradient - square)
                weight -= rate * mean / (np.sqrt(square) + 1e-8) + lr * args.weight_decay * weight
        guesses = log_softmax(activate(val_x @ w1 + b1) @ w2 + b2)
        loss, accuracy = -guesses[np.arange(len(val_y)), val_y].mean(), (guesses.argmax(1) == val_y).mean()
        print(f"epoch {epoch}  val_loss: {loss:.4f}  accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
