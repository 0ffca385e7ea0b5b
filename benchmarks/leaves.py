"""EfficientNet-B2 takes real steps at 1024 px, with accumulation 4.

    python benchmarks/leaves.py DATA [KEY=VALUE ...]

DATA holds images/ and masks/, in which lesions are red. The class is whether a leaf has more lesion than the median.
"""

import argparse
import csv
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

import dualtrain
from dualtrain.units import format_bytes

MODEL, SIZE, ACCUMULATION = "efficientnet_b2", 1024, 4


def lesion_share(mask: Path) -> float:
    red, green, _ = np.asarray(Image.open(mask).convert("RGB")).transpose(2, 0, 1) > 127
    return red.sum() / (red | green).sum()


def write_table(data: Path, table: Path) -> None:
    shares = {mask.stem: lesion_share(mask) for mask in sorted((data / "masks").iterdir())}
    median = np.median(list(shares.values()))
    with table.open("w", newline="", encoding="utf-8") as file:
        rows = [(name, "severe" if share > median else "mild") for name, share in shares.items()]
        csv.writer(file).writerows([("image", "label"), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        write_table(arguments.data, work / "labels.csv")
        shards = dualtrain.pack(work / "labels.csv", work / "shards", images=arguments.data / "images", size=SIZE).path
        recipe = {
            "data": {"path": shards, "validation": {"folds": 3}},
            "model": {"name": MODEL, "pretrained": False},
            "augment": {"crop_scale": [0.8, 1], "flip": "both"},
            "train": {"image_size": SIZE, "batch_size": ACCUMULATION, "norm_batch": 1, "epochs": 1},
            "hardware": {"micro_batch": 1},
            "run": {"dir": work / "run", "log_every": 1},
        }
        run = dualtrain.train(recipe, arguments.overrides)
        (stage,) = json.loads((run.dir / "plan.json").read_text())["stages"]
        rows = map(json.loads, (run.dir / "metrics.jsonl").read_text().splitlines())
        losses = [row["loss"] for row in rows if row["kind"] == "train"]
        weights = load_file(run.dir / "model.safetensors")
        torch.manual_seed(dualtrain.load_recipe(run.dir / "recipe.yaml").run.seed)
    initial = dict(timm.create_model(MODEL, num_classes=2).named_parameters())
    moved = sum(not torch.equal(weights[name], parameter) for name, parameter in initial.items())
    print(f"{run.step} steps of {stage['micro_batch']} x {stage['accumulation']} images, with losses {losses}")
    print(f"{moved} of {len(initial)} parameter tensors moved; {run.summary['dropped_steps']} steps were dropped")
    print(f"{run.summary['images_per_second'] or 0:.2f} images per second")
    print(f"{format_bytes(run.summary['peak_host_bytes'])} of host memory at the peak")
    whole = run.status == "finished" and run.summary["dropped_steps"] == 0
    if not (whole and stage["accumulation"] == ACCUMULATION and moved == len(initial)):
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
