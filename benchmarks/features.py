"""The feature cache on generated slides: the time of all folds beside one `embed`, and the RAM of whole bags.

    python benchmarks/features.py speed [--slides 20] [--tiles 256] [--model resnet18]
    python benchmarks/features.py memory [--slides 10 40]
    python benchmarks/features.py index [--slides 100 1000 3000]

Each command is measured as a whole process, and starts with an empty cache. The weights are random, which changes no
time. `memory` uses tiles of 16 px and a tiny backbone with 1,024 features, so that filling the cache takes minutes.
`index` does the same with many more slides, and trains on ten of them. All are opened, split and checked for leaks.
"""

import argparse
import hashlib
import io
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tifffile
import yaml
from PIL import Image

MOST_RATIO, MOST_BYTES = 1.3, 2 * 10**9
FOLDS, EPOCHS, WHOLE_BAG = 5, 20, 10_000
INDEX, _ROW_GROUP = "index.parquet", 2**20


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def measured(*arguments: object) -> Cost:
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as said:
        process = subprocess.Popen([sys.executable, "-m", "dualtrain", *map(str, arguments)], stdout=said, stderr=said)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            said.seek(0)
            sys.exit(f"dualtrain {arguments[0]} failed:\n{said.read()}")
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def pack_slides(folder: Path, slides: int, tiles: int, side: int) -> Path:
    """Each slide is a square of about so many tiles of stained noise, within glass."""
    random, across = np.random.default_rng(0), math.isqrt(tiles)
    for number in range(slides):
        cells = random.normal((200, 130, 180), 20, (8 * across, 8 * across, 3)).clip(0, 255).astype(np.uint8)
        pixels = np.pad(cells, [(32, 32), (32, 32), (0, 0)], constant_values=243)
        path = folder / "slides" / str(number % 2) / f"{number}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(
            path,
            pixels.repeat(side // 8, 0).repeat(side // 8, 1),
            tile=(256, 256),
            compression="jpeg",
            resolution=(2e4, 2e4),
            resolutionunit="CENTIMETER",
            metadata=None,
        )
    measured("pack", folder / "slides", folder / "shards", "--mpp", 0.5, "--tile-size", side, "--workers", 1)
    return folder / "shards"


def many_slides(folder: Path, slides: int) -> Path:
    """Shards that are written directly, since `pack` would take hours. Tiles differ in a number after their end."""
    shards, encoded = pack_slides(folder, 2, WHOLE_BAG, 16), io.BytesIO()
    Image.new("RGB", (16, 16), (200, 130, 180)).save(encoded, "PNG")
    slide, manifest = pq.read_table(shards / INDEX)[:WHOLE_BAG], json.loads((shards / "manifest.json").read_text())
    length = len(picture := encoded.getvalue()) + 8
    with (shards / "shard-000000.tar").open("wb") as tar, pq.ParquetWriter(shards / INDEX, slide.schema) as index:
        for first in range(0, slides * WHOLE_BAG, _ROW_GROUP):
            numbers = np.arange(first, min(first + _ROW_GROUP, slides * WHOLE_BAG))
            tar.writelines(tiles := [picture + each.to_bytes(8, "little") for each in numbers.tolist()])
            owners, rows = numbers // WHOLE_BAG, slide.take(numbers % WHOLE_BAG)
            columns = {name: rows[name] for name in rows.schema.names}
            columns |= {"id": owners, "column:label": owners % 2, "source_checksum": owners + 1}
            columns |= {"offset": numbers * length, "length": [length] * len(tiles), "crc32": [*map(zlib.crc32, tiles)]}
            index.write_table(pa.table(columns).cast(slide.schema))
    manifest["index_sha256"] = hashlib.sha256((shards / INDEX).read_bytes()).hexdigest()
    manifest["shards"][0] |= {"samples": slides, "images": slides * WHOLE_BAG, "bytes": slides * WHOLE_BAG * length}
    (shards / "manifest.json").write_text(json.dumps(manifest))
    return shards


def write_recipe(shards: Path, name: str, model: dict[str, Any], **train: Any) -> Path:
    """All other keys keep their defaults, among them the whole bags and the report."""
    folder = shards.parent
    recipe = {
        "data": {"path": str(shards)},
        "model": model | {"pretrained": False},
        "train": {"freeze": "backbone", **train},
        "hardware": {"cache_dir": str(folder / f"{name}-cache")},
        "run": {"dir": str(folder / name)},
    }
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
    return path


def count_tiles(shards: Path) -> int:
    return sum(shard["images"] for shard in json.loads((shards / "manifest.json").read_text())["shards"])


def speed(folder: Path, slides: int, tiles: int, model: str) -> bool:
    shards = pack_slides(folder, slides, tiles, 256)
    recipe = write_recipe(shards, "folds", {"name": model}, epochs=EPOCHS)
    embed = measured("embed", recipe, "hardware.feature_cache=off", "--out", folder / "features.parquet")
    folds = measured("train", recipe, f"data.validation={{folds: {FOLDS}, fold: all}}")
    print(
        f"{slides} slides, {count_tiles(shards):,} tiles, {model}\n\n| Command | Seconds | CPU seconds |\n|---|---|---|"
    )
    for name, cost in (("embed", embed), (f"{FOLDS} folds of {EPOCHS} epochs", folds)):
        print(f"| {name} | {cost.seconds:.0f} | {cost.cpu_seconds:.0f} |")
    print(f"| Ratio | {folds.seconds / embed.seconds:.2f} | {folds.cpu_seconds / embed.cpu_seconds:.2f} |")
    spent = [each["seconds"] for each in json.loads((folder / "folds/summary.json").read_text())["folds"]]
    print("\nOf the folds' seconds:", {name: round(sum(each.get(name, 0) for each in spent), 1) for name in spent[0]})
    return folds.seconds <= MOST_RATIO * embed.seconds


def memory(folder: Path, counts: list[int], trains_on_all: bool) -> bool:
    model = {"name": "mobilenetv3_small_050"}
    print("| Slides | Tiles | Cache, MB | Peak of RAM, MB | Seconds | CPU seconds |\n|---|---|---|---|---|---|")
    peaks = []
    for slides in counts:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            place, share = Path(scratch), 1 if trains_on_all else min(1, 10 / slides)
            shards = pack_slides(place, slides, WHOLE_BAG, 16) if trains_on_all else many_slides(place, slides)
            recipe = write_recipe(shards, "run", model, epochs=2, batch_size=4, image_size=16)
            cost = measured("train", recipe, f"data.fraction={share}")
            stored, tiles = sum(each.stat().st_size for each in Path(scratch).rglob("*.features")), count_tiles(shards)
        figures = slides, tiles, stored / 1e6, cost.peak_bytes / 1e6, cost.seconds, cost.cpu_seconds
        print("".join(f"| {each:,.0f} " for each in figures) + "|", flush=True)
        peaks.append(cost.peak_bytes)
    return max(peaks) <= MOST_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory", "index"])
    parser.add_argument("--slides", type=int, nargs="+")
    parser.add_argument("--tiles", type=int, default=256)
    parser.add_argument("--model", default="resnet18")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "speed":
            met = speed(Path(scratch), (options.slides or [20])[0], options.tiles, options.model)
        else:
            usual = [10, 40] if options.what == "memory" else [100, 1000, 3000]
            met = memory(Path(scratch), options.slides or usual, trains_on_all=options.what == "memory")
    if not met:
        sys.exit(f"A target is missed: {MOST_RATIO} times the time of embed, and {MOST_BYTES / 1e9:g} GB.")


if __name__ == "__main__":
    main()
