"""Print a trained embedding's few-shot accuracy on the new classes, with the base classes as wrong answers to avoid."""

import argparse
from pathlib import Path

import torch
from fewshot import DATASETS, DEVICE, Embedding, accuracy, load, seed_everything


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=DATASETS, required=True)
    parser.add_argument("--model", type=Path, required=True, help="the folder that train.py wrote to")
    parser.add_argument("--shots", type=int, default=5, help="examples for each prototype")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    seed_everything(args.seed)
    saved = torch.load(args.model / "model.pt", map_location=DEVICE, weights_only=True)
    model = Embedding(**saved["shape"]).to(DEVICE)
    model.load_state_dict(saved["weights"])
    _, base, new = load(args.data)
    print(f"accuracy: {accuracy(model, base + new, args.shots, first=len(base)):.2%}")


if __name__ == "__main__":
    main()
