"""Tell the objects from the floor in the recorded frames, with a small convolutional network and `labq.Trainer`."""

import torch
from torch import nn

import labq
from labq.data import RecordedDataset


def to_tensors(frame):
    """The image and its foreground, at a quarter of the resolution."""
    camera = frame["camera"]
    image = torch.tensor(camera["rgb"][::4, ::4]).permute(2, 0, 1) / 255
    return image, torch.tensor(camera["mask"][::4, ::4] > 0).float()[None]


class Segmenter(labq.Trainer):
    ds_dir = "data/shapes"
    lr = 1e-2

    def make_datasets(self):
        splits = {"train": "train", "eval": "val"}
        return {name: RecordedDataset(self.ds_dir, split, transform=to_tensors) for name, split in splits.items()}

    def make_model(self):
        hidden = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Conv2d(16, 1, 1))

    def make_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=self.lr)

    def step(self, model, batch):
        images, truth = batch
        logits = model(images - 0.5)
        found = (logits > 0).float()
        areas = {"both": (found * truth).sum((1, 2, 3)), "either": torch.maximum(found, truth).sum((1, 2, 3))}
        return nn.functional.binary_cross_entropy_with_logits(logits, truth), areas

    def on_outputs(self, split, outputs):
        return {"iou": outputs["both"].sum() / outputs["either"].sum()}
