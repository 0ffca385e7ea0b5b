"""Generated images with masks, and a recipe that segments them in a moment."""

import warnings

import numpy as np
import pytest
from PIL import Image

import dualtrain

LEAF_COLOURS = np.array([[0, 0, 0], [0, 0xB0, 0], [0xFF, 0, 0]], np.uint8)


def scene(index, size=(48, 72)):
    """Noise with a red box of class 1 and a green one of class 2, as pixels and mask."""
    random, mask = np.random.default_rng(index), np.zeros(size, np.uint8)
    pixels = random.integers(0, 100, (*size, 3), np.uint8)
    for number in (1, 2):
        top, left = (random.integers(0, side - 20) for side in size)
        box = slice(top, top + random.integers(12, 20)), slice(left, left + random.integers(12, 20))
        mask[box] = number
    for number in (1, 2):
        pixels[mask == number, number - 1] += 150
    return pixels, mask


def write_scenes(folder, count=4, draw=Image.fromarray, name="{}.png", size=(48, 72)):
    """Write images/ and masks/, and return the true masks."""
    for each in ("images", "masks"):
        (folder / each).mkdir(parents=True, exist_ok=True)
    scenes = [scene(index, size) for index in range(count)]
    for index, (pixels, mask) in enumerate(scenes):
        Image.fromarray(pixels).save(folder / "images" / f"{index:02d}.png")
        if draw:
            draw(mask).save(folder / "masks" / name.format(f"{index:02d}"))
    return [mask for _, mask in scenes]


def pack_scenes(folder, count=20):
    write_scenes(folder, count)
    return dualtrain.pack(folder / "images", folder / "shards", masks=folder / "masks").path


def mask_recipe(shards, run, overrides=()):
    content = {
        "data": {"path": str(shards), "label": "mask", "fit": "tile", "validation": {"folds": 5}},
        "task": {"kind": "segmentation"},
        "model": {"name": "test_resnet", "pretrained": False},
        "augment": {"flip": "both", "quarter_turns": True},
        "train": {"image_size": 32, "batch_size": 8, "epochs": 1, "lr": 0.01},
        "hardware": {"backend": "cpu"},
        "run": {"dir": str(run), "report": False},
    }
    return dualtrain.load_recipe(content, overrides)


def decoded_by_pycocotools(code, size):
    """A table's code lists each run's start and length. COCO's lists the lengths of the gaps and the runs in turn."""
    coco, (starts, lengths) = pytest.importorskip("pycocotools.mask"), np.array(code.split(), int).reshape(-1, 2).T
    edges = np.column_stack([starts - 1, starts - 1 + lengths]).ravel()
    counts = np.diff([0, *edges, np.prod(size)]).tolist()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return coco.decode(coco.frPyObjects({"counts": counts, "size": list(size)}, *size))
