"""Segmentation: Dice on CHASE_DB1 beside a plain loop, and sliding windows beside MONAI's and on a huge TIFF.

python -m benchmarks.segmentation chase CHASEDB1 WORK [--plain] [OVERRIDES]
python -m benchmarks.segmentation windows WORK/run IMAGE
python -m benchmarks.segmentation huge WORK/run IMAGE WORK [--side 30000]
"""

import argparse
import csv
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import dualtrain
from dualtrain.models.network import run_backbone
from dualtrain.tasks.segmentation.windows import OVERLAP
from dualtrain.transforms.preprocessor import normalisation_of

_TRAINED = 20
"""The usual split: the first 20 retinas, and the last 8, with the first observer's masks."""


def chase(folder: Path, work: Path, plain: bool, overrides: list[str]) -> None:
    names = sorted(each.name for each in folder.glob("*.jpg"))
    if not (work / "shards").exists():
        work.mkdir(parents=True, exist_ok=True)
        with (work / "retinas.csv").open("w", newline="") as file:
            rows = [(name, "train" if at < _TRAINED else "val") for at, name in enumerate(names)]
            csv.writer(file).writerows([("image", "split"), *rows])
        dualtrain.pack(work / "retinas.csv", work / "shards", images=folder, masks=folder / "*_1stHO.png")
        dualtrain.init(work / "shards", work / "recipe.yaml")
    run = dualtrain.train(work / "recipe.yaml", [f"run.dir={work / 'run'}", *overrides])
    print(f"dualtrain: Dice {run.metrics['dice']:.4f} after {run.step} steps.")
    if plain:
        train = dualtrain.load_recipe(run.dir / "recipe.yaml").train
        side, own = train.image_size[0], partial(run_backbone, dualtrain.load(run.dir, device="cpu").module)
        steps = round(run.step * _flops(own, side) / _flops(_plain_model().eval(), side))
        dice = _plain_loop(folder, names, steps, train.batch_size, side)
        print(f"A plain loop over a ResNet-18 U-Net, with equal arithmetic: Dice {dice:.4f} after {steps} steps.")


def _flops(model: Callable[[torch.Tensor], torch.Tensor], side: int) -> int:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, side, side))
    return counter.get_total_flops()


def _plain_model() -> torch.nn.Module:
    import segmentation_models_pytorch as smp

    return smp.Unet("tu-resnet18.a1_in1k", encoder_weights=True)


def _plain_loop(folder: Path, names: list[str], steps: int, batch_size: int, side: int) -> float:
    """Random tiles with flips, cross-entropy plus Dice, and AdamW on one cycle."""
    from segmentation_models_pytorch.losses import DiceLoss

    torch.manual_seed(0)
    pixels = torch.from_numpy(np.stack([Image.open(folder / name) for name in names])).permute(0, 3, 1, 2)
    truth = torch.from_numpy(np.stack([Image.open(folder / name.replace(".jpg", "_1stHO.png")) for name in names]))
    data = torch.cat([(pixels / 255 - 0.45) / 0.225, truth[:, None] > 0], 1)
    model, dice_loss = _plain_model(), DiceLoss("binary")
    optimizer = torch.optim.AdamW(model.to(memory_format=torch.channels_last).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.1)
    random = np.random.default_rng(0)
    for _ in range(steps):
        places = random.integers([_TRAINED, data.shape[2] - side, data.shape[3] - side], size=(batch_size, 3))
        tiles = [data[at, :, top : top + side, left : left + side] for at, top, left in places]
        batch = torch.stack([tile.flip([axis for axis in (1, 2) if random.random() < 0.5]) for tile in tiles])
        logits, marked = model(batch[:, :3]), batch[:, 3:].contiguous()
        (F.binary_cross_entropy_with_logits(logits, marked) + dice_loss(logits, marked)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    scores, (height, width) = [], data.shape[2:]
    with torch.no_grad():
        for image in data[_TRAINED:]:
            found = model.eval()(F.pad(image[None, :3], (0, -width % 32, 0, -height % 32)))[0, 0, :height, :width] > 0
            scores.append(float(2 * (found * image[3]).sum() / (found.sum() + image[3].sum())))
    return float(np.mean(scores))


def windows(run: Path, image: Path) -> None:
    """The same model, windows, overlap and batch. Each side's median of nine turns."""
    from monai.inferers import sliding_window_inference

    model, pixels = dualtrain.load(run, device="cpu", micro_batch=8), np.array(Image.open(image).convert("RGB"))
    size, scales = dualtrain.load_recipe(run / "recipe.yaml").train.image_size, normalisation_of(model.module)
    mean, std = (torch.tensor(scales[key])[:, None, None] for key in ("mean", "std"))

    @torch.no_grad()
    def monai() -> np.ndarray:
        inputs = (torch.from_numpy(np.array(Image.open(image).convert("RGB"))).permute(2, 0, 1) / 255 - mean) / std
        blended = sliding_window_inference(
            inputs[None], size, 8, lambda batch: run_backbone(model.module, batch).softmax(1), OVERLAP, "gaussian"
        )
        return blended[0].argmax(0).numpy()

    seconds, masks = {"dualtrain": list[float](), "MONAI": []}, {}
    for name, work in [("dualtrain", lambda: model([image])[0]), ("MONAI", monai)] * 9:
        start = time.process_time()
        masks[name] = work()
        seconds[name].append(time.process_time() - start)
    print(
        "CPU seconds:",
        {name: f"{np.median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for name, each in seconds.items()},
    )
    print(f"{np.count_nonzero(masks['dualtrain'] != masks['MONAI'])} of {pixels[..., 0].size:,} pixels differ.")


def huge(run: Path, image: Path, work: Path, side: int) -> None:
    """Repeat a part of the image over a tiled TIFF, and predict that in a process of its own."""
    tile = np.array(Image.open(image).convert("RGB").resize((512, 512)))

    def tiles() -> Iterator[np.ndarray]:
        yield from (tile for _ in range((-(-side // 512)) ** 2))

    options = {"shape": (side, side, 3), "dtype": "uint8", "tile": (512, 512), "compression": "jpeg"}
    tifffile.imwrite(work / "huge.tif", tiles(), photometric="rgb", **options)
    start = time.perf_counter()
    command = ["predict", run, "--input", work / "huge.tif", "--out", work / "found"]
    subprocess.run([sys.executable, "-m", "dualtrain", *command], check=True)
    with tifffile.TiffFile(work / "found/huge.tif") as found:
        shape = found.pages.first.shape
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"A mask of {shape} in {time.perf_counter() - start:.0f} s, with a peak of {peak / 1e9:.2f} GB of RAM.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["chase", "windows", "huge"])
    parser.add_argument("arguments", nargs="+")
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--side", type=int, default=30_000)
    given = parser.parse_intermixed_args()
    first, second = map(Path, given.arguments[:2])
    if given.what == "chase":
        chase(first, second, given.plain, given.arguments[2:])
    elif given.what == "windows":
        windows(first, second)
    else:
        huge(first, second, Path(given.arguments[2]), given.side)


if __name__ == "__main__":
    main()
