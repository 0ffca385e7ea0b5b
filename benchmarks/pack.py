"""`pack` against a Pillow open, resize and save loop on the same cores: 12-megapixel JPEGs to 1024 px.

    python benchmarks/pack.py [--images 100] [--turns 3] [--workers N]

Then the peak memory of a fresh process that packs 1,000 images, and of one that packs 10,000. Those images have
a fifth of the side, which saves minutes and leaves less for a leak to hide behind.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from dualtrain.commands.pack import pack

HEIGHT, WIDTH, SIZE, QUALITY = 3000, 4000, 1024, 90
DISTINCT_PHOTOS = 4
FEW, MANY, MEMORY_SHRINK = 1_000, 10_000, 5
MIN_SPEEDUP, MAX_GROWTH = 1.5, 0.05


def write_photo(path: Path, seed: int, shrink: int) -> None:
    """Detail at several scales and some sensor noise, which gives a file about as large as a phone's."""
    random = np.random.default_rng(seed)
    pixels = 3 * random.standard_normal((HEIGHT, WIDTH, 1), np.float32)
    for scale, weight in ((200, 0.6), (25, 0.25), (5, 0.15)):
        coarse = random.integers(0, 256, (HEIGHT // scale, WIDTH // scale, 3), dtype=np.uint8)
        layer = Image.fromarray(coarse).resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR)
        pixels = pixels + weight * np.asarray(layer, np.float32)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).reduce(shrink).save(path, quality=QUALITY)


def write_photos(folder: Path, count: int, shrink: int = 1) -> list[Path]:
    folder.mkdir()
    paths = [folder / f"{index:06d}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        if index < DISTINCT_PHOTOS:
            write_photo(path, index, shrink)
        else:
            os.link(paths[index % DISTINCT_PHOTOS], path)
    return paths


def resize_with_pillow(path: Path, out: Path) -> None:
    with Image.open(path) as image:
        image.resize((SIZE, SIZE * HEIGHT // WIDTH)).save(out / path.name, quality=QUALITY)


def compare_speeds(scratch: Path, images: int, turns: int, workers: int) -> bool:
    paths = write_photos(scratch / "photos", images)
    print(f"{images} JPEGs of {HEIGHT}x{WIDTH} px, {paths[0].stat().st_size / 1e6:.1f} MB each, {workers} workers")
    pillow_rates, pack_rates = [], []
    with ProcessPoolExecutor(workers) as pool:
        list(pool.map(partial(resize_with_pillow, out=scratch), paths[:workers]))
        # The first pack of a process makes its imports, a fixed cost that is reported apart.
        write_photos(scratch / "one", 1)
        start = time.perf_counter()
        pack(scratch / "one", scratch / "first", size=SIZE)
        print(f"Start-up     {time.perf_counter() - start:6.1f} s")
        for turn in range(turns):
            start = time.perf_counter()
            list(pool.map(partial(resize_with_pillow, out=scratch), paths))
            middle = time.perf_counter()
            pack(scratch / "photos", scratch / f"shards-{turn}", size=SIZE, quality=QUALITY, workers=workers)
            pack_rates.append(images / (time.perf_counter() - middle))
            pillow_rates.append(images / (middle - start))
    ratios = np.divide(pack_rates, pillow_rates)
    print(f"Pillow loop  {statistics.median(pillow_rates):6.1f} images/s")
    print(f"pack         {statistics.median(pack_rates):6.1f} images/s")
    print(f"Ratio        {statistics.median(ratios):6.2f} ({ratios.min():.2f} to {ratios.max():.2f})", flush=True)
    return statistics.median(ratios) >= MIN_SPEEDUP


def peak_and_packed_bytes(photos: Path, workers: int) -> tuple[int, int]:
    packed = pack(photos, photos.with_suffix(".shards"), size=SIZE // 2, workers=workers)
    shutil.rmtree(packed.path)
    # getrusage's peak would start from the parent's.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes), packed.bytes


def compare_memory(scratch: Path, workers: int) -> bool:
    peaks = []
    for count in (FEW, MANY):
        write_photos(scratch / str(count), count, MEMORY_SHRINK)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak, packed = process.submit(peak_and_packed_bytes, scratch / str(count), workers).result()
        print(f"{count:6,} images: a peak of {peak / 1e6:.0f} MB for {packed / 1e6:.0f} MB of shards", flush=True)
        peaks.append(peak)
    return peaks[1] <= (1 + MAX_GROWTH) * peaks[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        is_fast = compare_speeds(Path(name), options.images, options.turns, options.workers)
        is_flat = compare_memory(Path(name), options.workers)
    if not is_fast:
        sys.exit(f"The target of {MIN_SPEEDUP} times Pillow's speed is missed.")
    if not is_flat:
        sys.exit(f"Memory grows by more than {MAX_GROWTH:.0%}.")


if __name__ == "__main__":
    main()
