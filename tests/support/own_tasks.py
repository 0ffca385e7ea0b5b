"""Generated images with boxes and points, and recipes that train the examples' and the guide's tasks in a moment."""

import json
import re
import textwrap

import numpy as np
from PIL import Image

import dualtrain
from tests.support.forks import ROOT
from tests.support.tables import write_table

EXAMPLES = ROOT / "examples/tasks"
PLUGINS = [EXAMPLES / f"{name}.py" for name in ("boxes", "distillation", "pretraining")]
COLOURS = ("red", "green")


def picture(index):
    """An image of 96x128 px, its boxes, and the centre of each colour's box. Every tenth has none."""
    random = np.random.default_rng(index)
    pixels, boxes, points = random.integers(0, 80, (96, 128, 3), np.uint8), [], []
    for channel, side in enumerate(random.permutation(2)):
        width, height = random.integers(24, 44, 2).tolist()
        x, y = int(64 * side + random.integers(64 - width)), int(random.integers(96 - height))
        if index % 10:
            pixels[y : y + height, x : x + width, channel] += 170
            boxes.append([x, y, x + width, y + height, COLOURS[channel]])
        points.append([x + width / 2, y + height / 2] if index % 10 else None)
    return pixels, boxes, points


def pack_pictures(folder, count=60):
    """Shrunk to half their size."""
    (folder / "images").mkdir(parents=True)
    rows = []
    for index in range(count):
        pixels, boxes, points = picture(index)
        Image.fromarray(pixels).save(folder / f"images/{index:02d}.png")
        label = "none" if not boxes else ("left", "right")[boxes[0][0] >= 64]
        rows.append(
            {"image": f"{index:02d}.png", "boxes": json.dumps(boxes), "points": json.dumps(points), "label": label}
        )
    return dualtrain.pack(write_table(folder / "labels.csv", rows), folder / "shards", size=64).path


def guide_plugin():
    """The file that a reader of the guide ends with."""
    text = (ROOT / "docs/own-task.md").read_text().partition("## The rules")[0]
    task, head, module, *methods = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return "\n".join([task.replace("@dualtrain", f"{textwrap.dedent(module)}\n\n@dualtrain"), head, *methods])


def own_recipe(kind, shards, run, overrides=()):
    content = {
        "data": {"path": str(shards), "validation": {"folds": 5}, "fit": "pad"},
        "task": {"kind": kind},
        "model": {"name": "test_resnet", "pretrained": False},
        "train": {"image_size": 64, "batch_size": 8, "epochs": 1, "lr": 0.005},
        "hardware": {"backend": "cpu"},
        "run": {"dir": str(run), "report": False},
    }
    return dualtrain.load_recipe(content, overrides)
