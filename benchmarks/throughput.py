"""Training speed from JPEGs on one GPU: dualtrain, a notebook's loop, and the bare model step as the limit.

    python benchmarks/throughput.py [--model efficientnet_b2] [--size 1024] [--cores 4] [--compile]

All take steps of AdamW on 4 batches of 8 in bf16, channels-last, without cuDNN's search. The first two crop and
flip generated photo-like JPEGs; the limit reuses one batch on the device and is not compiled.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice, repeat
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import datasets, transforms

import dualtrain

MICRO_BATCH, PASSES, WARM_STEPS = 8, 4, 3


def draw(folder: Path, size: int, index: int) -> None:
    """Smooth shapes under fine grain, which compress about as a photo does."""
    random = np.random.default_rng(index)
    shapes = Image.fromarray(random.integers(20, 235, (48, 48, 3), np.uint8)).resize((size, size), Image.BICUBIC)
    grain = random.integers(-7, 8, (size, size, 1), np.int16)
    (folder / str(index % 2)).mkdir(parents=True, exist_ok=True)
    pixels = (np.asarray(shapes) + grain).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(folder / str(index % 2) / f"{index}.jpg", quality=90)


def plain_loop(options: argparse.Namespace, batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> float:
    model = timm.create_model(options.model, num_classes=2).to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    stream, started = iter(batches), 0.0
    for step in range(options.steps):
        if step == WARM_STEPS:
            torch.cuda.synchronize()
            started = time.perf_counter()
        for images, labels in islice(stream, PASSES):
            images = images.to("cuda", non_blocking=True).contiguous(memory_format=torch.channels_last)
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels.to("cuda", non_blocking=True))
            (loss / PASSES).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    return (options.steps - WARM_STEPS) * PASSES * MICRO_BATCH / (time.perf_counter() - started)


def limit(options: argparse.Namespace, folder: Path) -> float:
    images = torch.randn(MICRO_BATCH, 3, options.size, options.size, device="cuda")
    labels = torch.arange(MICRO_BATCH, device="cuda") % 2
    return plain_loop(options, repeat((images.contiguous(memory_format=torch.channels_last), labels)))


def notebook(options: argparse.Namespace, folder: Path) -> float:
    steps = [transforms.RandomResizedCrop(options.size, (0.6, 1)), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
    images = datasets.ImageFolder(folder / "images", transforms.Compose(steps))
    loader = torch.utils.data.DataLoader(images, MICRO_BATCH, shuffle=True, num_workers=options.cores, pin_memory=True)
    return plain_loop(options, loader)


def ours(options: argparse.Namespace, folder: Path, **hardware: object) -> float:
    recipe = {
        "data": {"path": str(folder / "shards"), "validation": None},
        "model": {"name": options.model, "pretrained": False},
        "augment": {"crop_scale": [0.6, 1.0], "flip": "horizontal"},
        "train": {"image_size": options.size, "batch_size": MICRO_BATCH * PASSES, "epochs": 1, "lr": 1e-4},
        "hardware": {"backend": "cuda", "precision": "bf16", "micro_batch": MICRO_BATCH, **hardware},
        "run": {"dir": tempfile.mkdtemp(dir=folder), "report": False},
    }
    summary = dualtrain.train(recipe, {"train.norm_batch": MICRO_BATCH}).summary
    print(f"{summary['images_per_second']:.1f} images/s, {summary['energy_joules']} J, seconds: {summary['seconds']}")
    return summary["images_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="efficientnet_b2")
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--cores", type=int, default=4, help="the host is held to this many")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="add dualtrain with hardware.compile=true")
    options = parser.parse_args()
    contestants = {"limit": limit, "notebook loop": notebook, "dualtrain": partial(ours, compile=False)}
    if options.compile:
        contestants["dualtrain, compiled"] = partial(ours, compile=True)
    speeds: dict[str, list[float]] = {name: [] for name in contestants}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with ThreadPoolExecutor() as pool:
            list(pool.map(partial(draw, folder / "images", options.size), range(options.steps * PASSES * MICRO_BATCH)))
        packed = dualtrain.pack(folder / "images", folder / "shards")
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), sorted(os.sched_getaffinity(0))[: options.cores])
        torch.set_num_threads(options.cores)
        for _ in range(options.repeats):
            for contestant, run in contestants.items():
                speeds[contestant].append(run(options, folder))
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {packed.bytes / packed.samples / 1e3:.0f} KB JPEGs"
    )
    for contestant, each in speeds.items():
        figures = f"{statistics.median(each):.0f} images/s ({min(each):.0f} to {max(each):.0f})"
        print(f"{options.model}, {options.size} px, {options.cores} cores, {contestant}: {figures}")


if __name__ == "__main__":
    main()
