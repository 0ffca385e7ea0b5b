"""`evaluate` on 5 runs of 50,000 stored rows, and `load`'s call on one image beside the bare model.

python benchmarks/comparing.py [evaluate] [load]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.special import softmax

import dualtrain
from dualtrain.evaluation.cases import Cases
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.predictions import write_predictions
from dualtrain.runs.truth import write_truth
from dualtrain.tasks.predictions import Predictions
from dualtrain.tasks.vector import vector_task

ROWS, RUNS = 50_000, 5
COMMAND = """
import atexit, sys
from dualtrain.cli.main import main
atexit.register(lambda: print("torch" in sys.modules, file=sys.stderr))
main()
"""


def train(folder: Path, kind: str, classes: int, model: str, side: int) -> Path:
    """On a few generated images, since only the run's form matters."""
    random = np.random.default_rng(0)
    for index in range(4 * classes):
        (folder / f"images/{index % classes}").mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (side // 4, side // 4, 3), np.uint8))
        coarse.resize((side, side)).save(folder / f"images/{index % classes}/{index}.jpg", quality=90)
    recipe = {
        "data": {"path": dualtrain.pack(folder / "images", folder / "shards").path, "validation": {"folds": 2}},
        "task": {"kind": kind},
        "model": {"name": model, "pretrained": False},
        "train": {"image_size": side, "batch_size": 2, "epochs": 1, "freeze": "backbone"},
        "run": {"dir": folder / "run", "report": False, "drop_checkpoints": True},
    }
    return dualtrain.train(recipe).dir


def time_evaluate(folder: Path, kind: str, classes: int) -> None:
    template, random = RunFolder(train(folder, kind, classes, "test_resnet", 32)), np.random.default_rng(0)
    target, rows = vector_task(template.card().encoding.main, "This benchmark"), np.arange(ROWS)
    truth = random.integers(classes, size=(ROWS, 1)).astype(float)
    ids, groups, pools = (np.array(list(map(str, each)), object) for each in (rows, rows // 4, [""] * ROWS))
    runs = [RunFolder(folder / f"run-{number}") for number in range(RUNS)]
    for run in runs:
        run.path.mkdir()
        for name in ("run.json", "summary.json"):
            (run.path / name).write_bytes((template.path / name).read_bytes())
        logits = 2 * target.as_scores(truth) + random.normal(size=(ROWS, classes))
        scores = softmax(logits, 1).astype(np.float32)
        write_predictions(run.predictions_file, Predictions(list(ids), target.decide(scores), target.names, scores))
        write_truth(run, Cases(ids, rows, truth, groups, pools, 0 * rows), np.ones(ROWS, bool))
    started = time.perf_counter()
    command = [sys.executable, "-c", COMMAND, "evaluate", *(run.path for run in runs), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds, metrics = time.perf_counter() - started, ", ".join(json.loads(done.stdout)["metrics"])
    print(f"evaluate, {kind} of {classes} ({metrics}): {seconds:.1f} s. torch imported: {done.stderr.split()[-1]}")


def time_load(folder: Path, name: str, side: int) -> None:
    model, path = dualtrain.load(train(folder, "binary", 2, name, side)), folder / "images/0/0.jpg"
    device, array = next(model.module.parameters()).device, np.asarray(Image.open(path))

    def bare(pixels: np.ndarray) -> None:
        with torch.no_grad(), torch.autocast(device.type, enabled=device.type == "cuda"):
            images = torch.tensor(pixels, device=device).permute(2, 0, 1)[None]
            model.module((images / 255 - 0.45) / 0.22).sigmoid().cpu()

    ways: dict[str, Callable[[], object]] = {
        "path": lambda: model([path]),
        "bare path": lambda: bare(np.asarray(Image.open(path))),
        "array": lambda: model([array]),
        "bare array": lambda: bare(array),
    }
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    for _ in range(11):
        for way, call in ways.items():
            started = time.perf_counter()
            call()
            seconds[way].append(time.perf_counter() - started)
    for way in ("path", "array"):
        ours, theirs = (statistics.median(seconds[each][1:]) for each in (way, f"bare {way}"))
        print(f"load, {name} at {side} px, one {way}: {1000 * ours:.0f} ms, {ours / theirs:.2f} times the bare model")


if __name__ == "__main__":
    parts = sys.argv[1:] or ["evaluate", "load"]
    for kind, classes in [("binary", 2), ("multiclass", 10)] * ("evaluate" in parts):
        with tempfile.TemporaryDirectory() as scratch:
            time_evaluate(Path(scratch), kind, classes)
    for name, side in [("resnet18", 224), ("efficientnet_b2", 1024)] * ("load" in parts):
        with tempfile.TemporaryDirectory() as scratch:
            time_load(Path(scratch), name, side)
