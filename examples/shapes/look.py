"""Draw the first frames, with a dot where each pose puts its object, above their masks: python look.py DS_DIR"""

import sys

import numpy as np
from PIL import Image, ImageDraw

from labq.data import RecordedDataset

COLOURS = np.random.default_rng(0).integers(60, 256, (256, 3), dtype=np.uint8)
COLOURS[0] = 0


def pixel_of(camera, thing):
    x, y, z = camera["K"] @ (np.linalg.inv(camera["TWC"]) @ thing["TWO"])[:3, 3]
    return x / z, y / z


def draw(frame):
    camera = frame["camera"]
    image = Image.fromarray(camera["rgb"])
    pen = ImageDraw.Draw(image)
    for thing in frame["objects"]:
        x, y = pixel_of(camera, thing)
        pen.ellipse([x - 2, y - 2, x + 2, y + 2], fill="red")
        pen.text((x + 4, y), thing["label"], fill="black")
    return np.vstack([image, COLOURS[camera["mask"]]])


if __name__ == "__main__":
    frames = RecordedDataset(sys.argv[1] if sys.argv[1:] else "data/shapes")
    Image.fromarray(np.hstack([draw(frames[index]) for index in range(min(4, len(frames)))])).save("frames.png")
    print("Wrote frames.png")
