"""Generated images with a known region: a half ellipse on black, as in a mammogram, and a bright spot."""

import csv
import io

import numpy as np
from PIL import Image

from dualtrain.data.shards import ShardSet


def mammogram(seed=0, height=500, width=400, side="left", white=4095):
    """The pixels, and the breast's mask. It fades towards the skin, and a brighter label is burnt in beside it."""
    random = np.random.default_rng(seed)
    rows, columns = np.mgrid[:height, :width]
    radius = np.hypot((rows - height * random.uniform(0.45, 0.55)) / (0.35 * height), columns / (0.45 * width))
    breast = radius < 1
    pixels = np.where(breast, (0.08 + 0.5 * np.sqrt((1 - radius).clip(0))) * random.uniform(0.9, 1.1, radius.shape), 0)
    pixels[height // 20 : height // 8, -width // 4 : -width // 20] = 1
    pixels = (pixels * white).astype(np.uint16 if white > 255 else np.uint8)
    return (pixels, breast) if side == "left" else (pixels[:, ::-1], breast[:, ::-1])


def spotted(seed, centres, size=(96, 128), radius=6):
    """Dark noise with a white square at each of `centres`."""
    pixels = np.random.default_rng(seed).integers(0, 40, (*size, 3), np.uint8)
    for row, column in centres:
        pixels[row - radius : row + radius, column - radius : column + radius] = 255
    return pixels


def save_set(folder, images, **columns):
    """images/N.png and table.csv, whose path is returned."""
    (folder / "images").mkdir(parents=True)
    for index, pixels in enumerate(images):
        Image.fromarray(np.ascontiguousarray(pixels)).save(folder / "images" / f"{index}.png")
    return save_table(folder / "table.csv", image=[f"{index}.png" for index in range(len(images))], **columns)


def save_table(path, **columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def stored(path):
    shards = ShardSet(path)
    return [np.asarray(Image.open(io.BytesIO(shards.read(index)))) for index in range(len(shards))]
