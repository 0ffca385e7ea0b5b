"""A generated data set and a recipe that trains on it in a moment."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

import dualtrain
from dualtrain.recipe.loading import dump_recipe
from dualtrain.tasks.classification.exclusive import Multiclass
from dualtrain.tasks.encoding import Encoding

CLASSES = ("blue", "green", "red")
SIDE = 16


def tiny_pixels(index, side=SIDE):
    """Sample `index`, whose class is CLASSES[index % 3]: noise around a colour of its own."""
    random = np.random.default_rng(index)
    colour = random.integers(0, 90, 3)
    colour[2 - index % 3] += 70
    return (colour + random.integers(0, 96, (side, side, 3))).astype(np.uint8)


def pack_tiny(folder, training=64, validation=16, *, pixels=tiny_pixels, shard_size=None):
    """Write images/, labels.csv and shards/, whose path is returned. The training samples come first."""
    folder = Path(folder)
    (folder / "images").mkdir(parents=True)
    with (folder / "labels.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "label", "split"])
        for index in range(training + validation):
            Image.fromarray(pixels(index)).save(folder / "images" / f"{index:04d}.png")
            writer.writerow([f"{index:04d}.png", CLASSES[index % 3], "train" if index < training else "val"])
    return dualtrain.pack(folder / "labels.csv", folder / "shards", shard_size=shard_size).path


def tiny_recipe(shards, run, overrides=()):
    """On the default data: 2 epochs of 4 steps, each of 16 samples in groups of 4."""
    content = {
        "data": {"path": str(shards), "fit": "pad", "validation": {"column": "split", "value": "val"}},
        "model": {"name": "tiny_norm_net", "pretrained": False},
        "train": {
            "image_size": SIDE,
            "batch_size": 16,
            "norm_batch": 4,
            "epochs": 2,
            "optimizer": "sgd",
            "lr": 0.1,
            "schedule": "cosine",
            "warmup_epochs": 0.5,
        },
        "hardware": {"backend": "cpu"},
        "run": {"dir": str(run), "log_every": 1, "report": False},
    }
    return dualtrain.load_recipe(content, overrides)


def write_recipe(path, recipe):
    Path(path).write_text(dump_recipe(recipe), encoding="utf-8")
    return Path(path)


def encoding_of(classes):
    return Encoding([Multiclass(list(map(str, range(classes))), [1] * classes, classes, indexed=True)])
