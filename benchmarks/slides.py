"""Packing a generated slide of 100,000 px a side, beside a plain OpenSlide loop on the same cores.

    python benchmarks/slides.py [--workers 2] [--turns 3]

Each is timed as a whole process. The loop finds tissue on a thumbnail, and saves each tile as a JPEG from a pool of
processes. The slide is written once as a plain tiled TIFF, and once as Aperio's.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image

SIDE, TILE, MPP, QUALITY = 100_000, 256, 0.5, 90
MOST_BYTES = 10**9


def write_slide(path: Path, tiles: int) -> None:
    """Glass, with a square of about so many tiles of tissue. Its edges lie between those of the small levels' tiles."""
    import imagecodecs
    import tifffile

    random, first = np.random.default_rng(0), 64 * TILE
    last, aperio = first + round(tiles**0.5) * TILE, path.suffix == ".svs"
    coarse = (random.normal((200, 130, 180), 30, (32, 32, 3)).clip(0, 255).astype(np.uint8) for _ in range(16))
    textures = [np.asarray(Image.fromarray(each).resize((TILE, TILE))) for each in coarse]

    def encoded(step: int) -> Iterator[bytes]:
        made: dict[tuple[bytes, bytes, int], bytes] = {}
        places = np.arange(0, -(-SIDE // step // TILE) * TILE * step, step).reshape(-1, TILE)
        inside = (places >= first) & (places < last)
        for rows in inside:
            for number, columns in enumerate(inside):
                if (key := (rows.tobytes(), columns.tobytes(), number % 16)) not in made:
                    pixels = np.where((rows[:, None] & columns)[..., None], textures[number % 16], np.uint8(243))
                    made[key] = bytes(imagecodecs.jpeg8_encode(pixels, level=80))
                yield made[key]

    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for step in (1, 4, 16, 64):
            file.write(
                encoded(step),
                shape=(SIDE // step, SIDE // step, 3),
                dtype="uint8",
                tile=(TILE, TILE),
                compression="jpeg",
                metadata=None,
                subfiletype=int(step > 1 and not aperio),
                description=f"Aperio Image Library\n|MPP = {MPP}" if aperio else None,
                resolution=(1e4 / MPP / step, 1e4 / MPP / step),
                resolutionunit="CENTIMETER",
            )


def save_tiles(path: Path, out: Path, corners: list[list[int]]) -> None:
    import openslide

    slide = openslide.OpenSlide(path)
    for y, x in corners:
        slide.read_region((x, y), 0, (TILE, TILE)).convert("RGB").save(out / f"{y}_{x}.jpg", quality=QUALITY)


def plain_loop(path: Path, out: Path, workers: int) -> None:
    import openslide

    out.mkdir()
    count = SIDE // TILE
    grey = np.asarray(openslide.OpenSlide(path).get_thumbnail((count, count)).convert("L"))
    parts = np.array_split(np.argwhere(grey < 220) * TILE, workers)
    with get_context("fork").Pool(workers) as pool:
        pool.starmap(save_tiles, [(path, out, part.tolist()) for part in parts])


def timed(command: list[object], out: Path) -> tuple[float, int]:
    """Its seconds, and its peak of resident bytes."""
    shutil.rmtree(out, ignore_errors=True)
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--plain", nargs=2, type=Path, help=argparse.SUPPRESS)
    options, missed = parser.parse_args(), False
    if options.plain:
        return plain_loop(options.plain[0], options.plain[1], options.workers)
    print("| Slide | Tiles | pack, s | Its peak, MB | Plain loop, s |\n|---|---|---|---|---|")
    for name, tiles in (("a.tif", 1024), ("a.tif", 10_000), ("a.svs", 1024), ("a.svs", 10_000)):
        with tempfile.TemporaryDirectory() as scratch:
            folder, out, workers = Path(scratch) / "slides", Path(scratch) / "out", ["--workers", options.workers]
            folder.mkdir()
            write_slide(folder / name, tiles)
            commands = ["-m", "dualtrain", "pack", folder, out, "--mpp", MPP], [__file__, "--plain", folder / name, out]
            turns = [[timed([*command, *workers], out) for command in commands] for _ in range(options.turns)]
        ours, theirs = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
        peak = max(turn[0][1] for turn in turns)
        print(f"| {name[1:]} | {tiles:,} | {ours:.1f} | {peak / 1e6:.0f} | {theirs:.1f} |", flush=True)
        missed |= peak > MOST_BYTES or (tiles == 10_000 and ours > theirs)
    if missed:
        sys.exit("A target is missed: under 1 GB, and on 10,000 tiles at least as fast as the plain loop.")


if __name__ == "__main__":
    main()
