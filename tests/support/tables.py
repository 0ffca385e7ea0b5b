"""Tiny images beside a table with a column of every kind."""

import csv

from PIL import Image

import dualtrain
from tests.support.tiny import CLASSES, tiny_pixels


def table_row(index):
    kind, secret = index % 3, index // 3 % 2
    return {
        "image": f"{index:04d}.png",
        "label": CLASSES[kind],
        "split": "train" if index < 64 else "val",
        "patient": f"p{index // 4}",
        "side": "LR"[index % 2],
        "is_red": int(kind == 2),
        "is_warm": int(kind > 0),
        "tags": ["", "warm", "warm red"][kind],
        "amount": 100 + 50 * kind,
        "sparse": CLASSES[kind] if index % 2 else "",
        "secret": ["no", "yes"][secret],  # The image says nothing of it, but `age` does.
        "age": "" if index % 16 == 0 else 30 + 40 * secret + index % 5,
        "fold": index // 32,
    } | {f"soft_{name}": 0.8 if place == kind else 0.1 for place, name in enumerate(CLASSES)}


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def pack_table(folder):
    (folder / "images").mkdir()
    rows = [table_row(index) for index in range(96)]
    for index, row in enumerate(rows):
        Image.fromarray(tiny_pixels(index)).save(folder / "images" / row["image"])
    return dualtrain.pack(write_table(folder / "table.csv", rows), folder / "shards").path
