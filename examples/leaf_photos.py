"""Draws leaves on a table, for the tutorial.

    python examples/leaf_photos.py photos

It writes photos/labelled/CLASS/N.jpg, and photos/new/N.jpg without classes.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

CLASSES = ("healthy", "holes", "rust")


def draw_leaf(kind: str, random: np.random.Generator, side: int) -> Image.Image:
    leaf = Image.new("RGBA", (side, side))
    pen, along = ImageDraw.Draw(leaf), np.linspace(0, 1, 40)
    green = tuple(random.integers((40, 100, 30), (100, 160, 70)).tolist())
    width = random.uniform(0.17, 0.26) * np.sin(np.pi * along**0.8)
    edge = np.r_[np.c_[0.1 + 0.8 * along, 0.5 - width], np.c_[0.1 + 0.8 * along, 0.5 + width][::-1]]
    pen.polygon((edge * side).ravel().tolist(), green)
    vein, thickness = tuple(value + 45 for value in green), max(1, side // 200)
    pen.line([0.04 * side, side / 2, 0.88 * side, side / 2], vein, 2 * thickness)
    for at in range(3, 33, 5):
        for sign in (-1, 1):
            points = np.array([0.1 + 0.8 * along[at], 0.5, 0.1 + 0.8 * along[at + 5], 0.5 + 0.9 * sign * width[at + 5]])
            pen.line((points * side).tolist(), vein, thickness)
    for at in random.integers(6, 32, 0 if kind == "healthy" else random.integers(1, 7)):
        centre = np.array([0.1 + 0.8 * along[at], 0.5 + random.uniform(-0.7, 0.7) * width[at]]) * side
        radius = random.uniform(0.005, 0.022) * side
        pen.ellipse([*(centre - radius), *(centre + radius)], (0, 0, 0, 0) if kind == "holes" else (205, 125, 35))
    return leaf.rotate(random.uniform(0, 360), Image.Resampling.BICUBIC)


def draw_photo(kind: str, seed: int, side: int) -> Image.Image:
    random, size = np.random.default_rng(seed), (side * 4 // 3, side)
    grain = random.integers((150, 140, 120), (225, 215, 200)) + random.normal(0, 9, (40, 3, 1))
    photo = Image.fromarray(grain.clip(0, 255).astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    leaf = draw_leaf(kind, random, side)
    photo.paste(leaf, (int(random.integers(0, side // 3)), 0), leaf)
    return photo.filter(ImageFilter.GaussianBlur(side / 800))


def write_photos(folder: Path, per_class: int = 100, side: int = 768) -> None:
    places = [(f"labelled/{kind}", kind) for kind in CLASSES for _ in range(per_class)]
    for seed, (place, kind) in enumerate(places + [("new", kind) for kind in CLASSES * 2]):
        (folder / place).mkdir(parents=True, exist_ok=True)
        draw_photo(kind, seed, side).save(folder / place / f"{seed:03d}.jpg", quality=90)


if __name__ == "__main__":
    print("Drawing 306 photos, which takes about half a minute.")
    write_photos(Path(sys.argv[1] if len(sys.argv) > 1 else "photos"))
