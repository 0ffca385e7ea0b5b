"""MAP@5 on identities that training never saw: ArcFace against the same network untrained.

    python benchmarks/retrieval.py

An identity is a pattern of 16 light and dark patches; each image shows it shifted, tinted and lit differently.
Exits with 1 unless training adds at least 0.2.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import dualtrain
from dualtrain.tasks.base import Gallery
from dualtrain.tasks.retrieval.matching import match

KNOWN, UNSEEN, IMAGES = 150, 50, 8


def draw(folder: Path, identities: range) -> Path:
    for identity in identities:
        pattern = np.random.default_rng(identity).random((4, 4)).repeat(6, 0).repeat(6, 1)
        (folder / "images" / str(identity)).mkdir(parents=True)
        for number in range(IMAGES):
            random = np.random.default_rng([identity, number])
            top, left = random.integers(0, 9, 2)
            grey = np.pad(pattern, ((top, 8 - top), (left, 8 - left)), constant_values=0.5)[..., None]
            pixels = grey * random.uniform(60, 120, 3) + random.uniform(0, 110, 3) + random.uniform(0, 20, (32, 32, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / "images" / str(identity) / f"{number}.png")
    return dualtrain.pack(folder / "images", folder / "shards").path


def map5(features: dualtrain.Features) -> float:
    """Each identity's first image is its gallery, and the others are queries."""
    identities = np.array([int(name.split("/")[0]) for name in features.ids])
    known = np.array([name.endswith("/0.png") for name in features.ids])
    matches = match([features.values[~known]], [Gallery(features.values[known], identities[known])])
    return float(matches.precisions(identities[~known]).mean())


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        known, unseen = draw(folder / "known", range(KNOWN)), draw(folder / "unseen", range(KNOWN, KNOWN + UNSEEN))
        recipe = {
            "data": {"path": known, "validation": None},
            "task": {"kind": "retrieval"},
            "model": {
                "name": "test_resnet",
                "pretrained": False,
                "pool": "gem",
                "embedding": 64,
                "arcface": {"scale": 16},
            },
            "train": {"image_size": 64, "epochs": 12, "lr": 5e-3, "warmup_epochs": 1},
            "run": {"dir": folder / "run", "report": False},
        }
        before = map5(dualtrain.embed(recipe, folder / "before.parquet", input=unseen))
        after = map5(dualtrain.embed(dualtrain.train(recipe).dir, folder / "after.parquet", input=unseen))
    print(f"MAP@5 among {UNSEEN} unseen identities: {before:.3f} untrained, {after:.3f} with ArcFace")
    return int(after < before + 0.2)


if __name__ == "__main__":
    sys.exit(main())
