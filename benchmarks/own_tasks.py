"""The three tasks of examples/tasks/ on real images, cut down for a CPU.

python -m benchmarks.own_tasks boxes BCCD WORK [OVERRIDES]       BCCD holds JPEGImages/, Annotations/ and ImageSets/
python -m benchmarks.own_tasks distillation CLOTHING WORK        CLOTHING holds images/ and labels.csv
python -m benchmarks.own_tasks pretraining CLOTHING WORK

The same command again goes on where it stopped.
"""

import argparse
import contextlib
import csv
import io
import json
import statistics
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import dualtrain

EXAMPLES = Path(__file__).parents[1] / "examples/tasks"
SEEDS = (0, 1, 2)
LEAST_MAP50 = 0.80
_SIDE = 96
_TEACHER, _STUDENT = "convnext_tiny.fb_in22k_ft_in1k", "mobilenetv3_small_100.lamb_in1k"


def boxes(folder: Path, work: Path, overrides: list[str]) -> None:
    """Train on BCCD's `train`, validate on its `val`, and score the raw files of its `test`."""
    rows = [
        {"image": f"{name}.jpg", "split": split, "boxes": json.dumps(_annotated(folder / f"Annotations/{name}.xml"))}
        for split in ("train", "val", "test")
        for name in (folder / f"ImageSets/Main/{split}.txt").read_text().split()
    ]
    tested, images, plugins = (
        [row for row in rows if row["split"] == "test"],
        folder / "JPEGImages",
        EXAMPLES / "boxes.py",
    )
    if not (work / "shards").exists():
        dualtrain.pack(_written(work / "boxes.csv", rows), work / "shards", images=images, size=320)
    keys = [f"data.path={work / 'shards'}", f"run.dir={work / 'run'}", *overrides]
    run = dualtrain.train(EXAMPLES / "boxes.yaml", keys, plugins=plugins)
    test = _written(work / "test.csv", tested)
    own = dualtrain.evaluate(run.dir, test, images=images, plugins=plugins).metrics["map50"]
    predicted = dualtrain.predict(run.dir, test, images=images, plugins=plugins).to_arrow()["prediction"].to_pylist()
    coco = coco_map50([json.loads(row["boxes"]) for row in tested], list(map(json.loads, predicted)))
    print(f"map50 on the {len(tested)} test images: {own.value:.4f} ({own.low:.3f} to {own.high:.3f}).")
    print(f"pycocotools, from predict's boxes: {coco:.4f}. The target is {LEAST_MAP50}.")


def _annotated(path: Path) -> list[list[Any]]:
    """Two of BCCD's boxes are single points. dualtrain leaves those out, and so does this."""
    found = [
        [
            *(int(each.findtext(f"bndbox/{side}", "")) for side in ("xmin", "ymin", "xmax", "ymax")),
            each.findtext("name"),
        ]
        for each in ElementTree.parse(path).iter("object")
    ]
    return [box for box in found if box[2] > box[0] and box[3] > box[1]]


def coco_map50(truth: list[list[list[Any]]], predicted: list[list[list[Any]]]) -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    names = sorted({box[4] for image in truth + predicted for box in image})

    def records(images: list[list[list[Any]]]) -> list[dict[str, Any]]:
        pairs = [(image, box) for image, own in enumerate(images) for box in own]
        return [
            {"id": number, "image_id": image, "category_id": names.index(name), "bbox": [x0, y0, x1 - x0, y1 - y0]}
            | {"area": (x1 - x0) * (y1 - y0), "iscrowd": 0, "score": confidence[0] if confidence else 1}
            for number, (image, (x0, y0, x1, y1, name, *confidence)) in enumerate(pairs, 1)
        ]

    with contextlib.redirect_stdout(io.StringIO()):
        true = COCO()
        true.dataset = {"images": [{"id": at} for at in range(len(truth))], "annotations": records(truth), "info": {}}
        true.dataset["categories"] = [{"id": at} for at in range(len(names))]
        true.createIndex()
        evaluation = COCOeval(true, true.loadRes(records(predicted)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[1])


def _written(path: Path, rows: list[dict[str, str]]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def _clothing(folder: Path, work: Path) -> dict[str, Any]:
    if not (work / "shards").exists():
        dualtrain.pack(folder / "labels.csv", work / "shards", size=2 * _SIDE)
    return {"data.path": str(work / "shards"), "train.image_size": _SIDE, "run.report": False}


def _accuracies(name: str, recipe: Any, keys: dict[str, Any], work: Path, plugins: Any = ()) -> None:
    runs = [
        dualtrain.train(recipe, keys | {"run.dir": str(work / f"{name}-{seed}"), "run.seed": seed}, plugins=plugins)
        for seed in SEEDS
    ]
    found = [run.metrics["accuracy"] for run in runs]
    print(f"{name}: accuracy {statistics.mean(found):.3f}, from {', '.join(f'{each:.3f}' for each in found)}.")


def distillation(folder: Path, work: Path, overrides: list[str]) -> None:
    """The student alone has the same augmentation, epochs and seeds."""
    keys, recipe = _clothing(folder, work), dualtrain.load_recipe(EXAMPLES / "distillation.yaml", overrides)
    plain = {"data": {"path": keys["data.path"]}, "model": {"name": _STUDENT}, "train": {"epochs": recipe.train.epochs}}
    of_teacher = {"model.name": _TEACHER, "train.epochs": 4, "augment.flip": "horizontal"}
    teacher = dualtrain.train(plain, keys | of_teacher | {"run.dir": str(work / "teacher")})
    print(f"teacher: accuracy {teacher.metrics['accuracy']:.3f}.")
    taught = keys | {"task.args.teacher": str(teacher.dir)}
    _accuracies("distilled", recipe, taught, work, EXAMPLES / "distillation.py")
    _accuracies("alone", plain | {"augment": recipe.augment.model_dump(exclude_unset=True)}, keys, work)


def pretraining(folder: Path, work: Path, overrides: list[str]) -> None:
    """A small network from random weights, with and without pretraining on the same training images."""
    keys, model = _clothing(folder, work), {"model.name": "resnet10t", "model.pretrained": False}
    own = {"run.dir": str(work / "pretrained"), "task.args.square": 16}
    recipe = dualtrain.load_recipe(EXAMPLES / "pretraining.yaml", overrides)
    first = dualtrain.train(recipe, keys | model | own, plugins=EXAMPLES / "pretraining.py")
    print(f"pretraining: loss {first.metrics['loss']:.3f} on the held-out images.")
    plain = {"data": {"path": keys["data.path"]}, "model": {"name": "resnet10t"}, "augment": {"flip": "horizontal"}}
    # Given here, since the defaults for fine-tuning would differ from those for a random start.
    same = {"epochs": 6, "batch_size": 16, "lr": 1e-3, "warmup_epochs": 0.5, "clip_grad": 1}
    keys |= model | {f"train.{key}": value for key, value in same.items()} | {"augment.crop_scale": [0.8, 1]}
    _accuracies("after-pretraining", plain, keys | {"model.init_from": str(first.dir)}, work)
    _accuracies("from-random", plain, keys, work)


def main() -> None:
    tasks = {each.__name__: each for each in (boxes, distillation, pretraining)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    tasks[given.task](given.data, given.work, given.overrides)


if __name__ == "__main__":
    main()
