"""Learn an embedding on a dataset's base classes, and print its few-shot accuracy on their held-out halves."""

import argparse
from pathlib import Path

import torch
from fewshot import DATASETS, DEVICE, Embedding, accuracy, episode, load, seed_everything


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=DATASETS, required=True)
    parser.add_argument("--out", type=Path, required=True, help="the folder for model.pt")
    parser.add_argument("--alpha", type=float, default=0.2, help="the weight of learnt features against raw ones")
    parser.add_argument("--shots", type=int, default=5, help="examples for each prototype")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    seed_everything(args.seed)
    train, held_out, _ = load(args.data)
    shape = {"features": train[0].shape[1], "alpha": args.alpha}
    model = Embedding(**shape).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(1, args.steps + 1):
        loss = torch.nn.functional.cross_entropy(*episode(model, train, args.shots))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}  loss: {loss.item():.4f}")

    args.out.mkdir(parents=True, exist_ok=True)
    torch.save({"shape": shape, "weights": model.state_dict()}, args.out / "model.pt")
    print(f"accuracy: {accuracy(model, held_out, args.shots):.2%}")


if __name__ == "__main__":
    main()
