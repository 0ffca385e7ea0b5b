"""The feature cache on generated slides: the time of all folds beside one `embed`, and the RAM of whole bags.

    python benchmarks/features.py speed [--slides 20] [--tiles 256] [--model resnet18]
    python benchmarks/features.py memory [--slides 10 40]

Each command is measured as a whole process, and starts with an empty cache. The weights are random, which changes no
time. `memory` uses tiles of 16 px and a tiny backbone with 1,024 features, so that filling the cache takes minutes.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
import yaml

MOST_RATIO, MOST_BYTES = 1.3, 2 * 10**9
FOLDS, EPOCHS, WHOLE_BAG = 5, 20, 10_000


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


def memory(folder: Path, counts: list[int]) -> bool:
    model = {"name": "mobilenetv3_small_050"}
    print("| Slides | Tiles | Cache, MB | Peak of RAM, MB | Seconds | CPU seconds |\n|---|---|---|---|---|---|")
    peaks = []
    for slides in counts:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            shards = pack_slides(Path(scratch), slides, WHOLE_BAG, 16)
            cost = measured("train", write_recipe(shards, "run", model, epochs=2, batch_size=4, image_size=16))
            stored, tiles = sum(each.stat().st_size for each in Path(scratch).rglob("*.features")), count_tiles(shards)
        figures = slides, tiles, stored / 1e6, cost.peak_bytes / 1e6, cost.seconds, cost.cpu_seconds
        print("".join(f"| {each:,.0f} " for each in figures) + "|", flush=True)
        peaks.append(cost.peak_bytes)
    return max(peaks) <= MOST_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--slides", type=int, nargs="+")
    parser.add_argument("--tiles", type=int, default=256)
    parser.add_argument("--model", default="resnet18")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "speed":
            met = speed(Path(scratch), (options.slides or [20])[0], options.tiles, options.model)
        else:
            met = memory(Path(scratch), options.slides or [10, 40])
    if not met:
        sys.exit(f"A target is missed: {MOST_RATIO} times the time of embed, and {MOST_BYTES / 1e9:g} GB.")


if __name__ == "__main__":
    main()
