"""Accuracy on real photos, and whether `predict` on the originals repeats a run's own predictions.

    python benchmarks/clothing.py DATA RECIPE [KEY=VALUE ...]

DATA holds images/ and labels.csv, with the columns image, label and split.
"""

import argparse
import csv
import statistics
import sys
import tempfile
from pathlib import Path

import dualtrain

SEEDS = (0, 1, 2)
MIN_MEAN_ACCURACY = 0.68
MIN_AGREEMENT = 0.95


def predicted_classes(table: Path) -> dict[str, str]:
    """By the file's name without its extension, which a table's id may or may not have."""
    with table.open(newline="", encoding="utf-8") as file:
        return {Path(row["id"]).stem: row["prediction"] for row in csv.DictReader(file)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    accuracies, agreements = [], []
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        shards = dualtrain.pack(arguments.data / "labels.csv", work / "shards", size=256).path
        for seed in SEEDS:
            places = [f"data.path={shards}", f"run.dir={work / f'run-{seed}'}", f"run.seed={seed}"]
            run = dualtrain.train(arguments.recipe, [*arguments.overrides, *places])
            own = predicted_classes(run.dir / "predictions.csv")
            again = predicted_classes(dualtrain.predict(run.dir, arguments.data / "images", work / "again.csv").path)
            accuracies.append(run.metrics["accuracy"])
            agreements.append(statistics.mean(again[image] == own[image] for image in own))
            print(
                f"seed {seed}: accuracy {accuracies[-1]:.3f}, predict agrees on {agreements[-1]:.1%} of {len(own)}, "
                f"{run.summary['images_per_second']:.1f} images per second",
                flush=True,
            )
    print(f"mean accuracy {statistics.mean(accuracies):.3f} (target {MIN_MEAN_ACCURACY})")
    print(f"lowest agreement {min(agreements):.1%} (target {MIN_AGREEMENT:.0%})")
    if statistics.mean(accuracies) < MIN_MEAN_ACCURACY or min(agreements) < MIN_AGREEMENT:
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
