"""`pack` against a Pillow open, resize and save loop on the same cores: 12-megapixel JPEGs to 1024 px.

python benchmarks/pack.py [--images 200] [--workers N]
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from dualtrain.data.packing.pack import pack

HEIGHT, WIDTH, SIZE, QUALITY = 3000, 4000, 1024, 90
DISTINCT_PHOTOS = 4


def write_photo(path: Path, seed: int) -> None:
    """Detail at several scales and some sensor noise, which gives a file about as large as a phone's."""
    random = np.random.default_rng(seed)
    pixels = 3 * random.standard_normal((HEIGHT, WIDTH, 1), np.float32)
    for scale, weight in ((200, 0.6), (25, 0.25), (5, 0.15)):
        coarse = random.integers(0, 256, (HEIGHT // scale, WIDTH // scale, 3), dtype=np.uint8)
        layer = Image.fromarray(coarse).resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR)
        pixels = pixels + weight * np.asarray(layer, np.float32)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=QUALITY)


def write_photos(folder: Path, count: int) -> list[Path]:
    folder.mkdir()
    paths = [folder / f"{index:06d}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        if index < DISTINCT_PHOTOS:
            write_photo(path, seed=index)
        else:
            os.link(paths[index % DISTINCT_PHOTOS], path)
    return paths


def resize_with_pillow(path: Path, out: Path) -> None:
    with Image.open(path) as image:
        image.resize((SIZE, SIZE * HEIGHT // WIDTH)).save(out / path.name, quality=QUALITY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        paths = write_photos(scratch / "photos", options.images)
        megabytes = paths[0].stat().st_size / 1e6

        with ProcessPoolExecutor(options.workers) as pool:
            start = time.perf_counter()
            list(pool.map(partial(resize_with_pillow, out=scratch), paths))
            pillow_seconds = time.perf_counter() - start

        # The first pack of a process imports webdataset, a fixed cost that is reported apart.
        write_photos(scratch / "one", 1)
        start = time.perf_counter()
        pack(scratch / "one", scratch / "first", size=SIZE)
        startup_seconds = time.perf_counter() - start

        start = time.perf_counter()
        pack(scratch / "photos", scratch / "shards", size=SIZE, quality=QUALITY, workers=options.workers)
        pack_seconds = time.perf_counter() - start

    print(f"{options.images} JPEGs of {HEIGHT}x{WIDTH} px, {megabytes:.1f} MB each, {options.workers} workers")
    print(f"Pillow loop  {options.images / pillow_seconds:6.1f} images/s")
    print(f"pack         {options.images / pack_seconds:6.1f} images/s (start-up {startup_seconds:.1f} s)")
    print(f"ratio        {pillow_seconds / pack_seconds:6.2f}")


if __name__ == "__main__":
    main()
