"""`fit_memory` in a plain loop: the process's activation memory, and the distance from the plain loop's weights.

    .venv/bin/python -m benchmarks.fitting.own_loop [deeplab] [unet] [vit]    # the ViT needs transformers

Each loop runs in a process of its own. Its activation memory is its peak resident size, less that of the same loop on
two tiny images, which holds Python, weights and gradients. Exits with 1 if a third is not enough.
"""

import argparse
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

import dualtrain
from tests.support.own_models import UNet

BATCH, STEPS, SHARE = 8, 2, 0.3
SIDES = {"deeplab": 192, "unet": 192, "vit": 384}


def built(name: str, side: int) -> nn.Module:
    torch.manual_seed(0)
    if name == "deeplab":
        return torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None, num_classes=2)
    if name == "unet":
        return UNet(width=32, depth=4)
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768, "image_size": side}
    return ViTForImageClassification(ViTConfig(**sizes, hidden_dropout_prob=0.1))  # type: ignore[arg-type]


def trained(name: str, side: int, count: int, saves: bool, dtype: torch.dtype) -> tuple[dict[str, Tensor], str]:
    model, images = built(name, side).to(dtype).train(), torch.randn(count, 3, side, side, dtype=dtype)
    optimizer, told = torch.optim.SGD(model.parameters(), 1e-3), ""
    if saves and dtype == torch.float64:
        told = str(dualtrain.fit_memory(model, (images,), "min"))
    elif saves:
        fixed = images.nbytes + 2 * sum(parameter.nbytes for parameter in model.parameters())
        plain = dualtrain.fit_memory(model, (images,), "1TB").tensor_bytes
        told = str(dualtrain.fit_memory(model, (images,), int(fixed / 2 + SHARE * (plain - fixed / 2))))
    for _ in range(STEPS):
        output: Any = model(images)
        logits = output["out"] if name == "deeplab" else output.logits if name == "vit" else output
        F.cross_entropy(logits, logits.detach().argmin(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), told


def peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def activation_bytes(name: str, saves: bool) -> tuple[int, str]:
    trained(name, 32, 2, False, torch.float32)
    dualtrain.fit_memory(UNet(), (torch.ones(2, 3, 8, 8),), "min")  # So that its imports count on both sides.
    before = peak_bytes()
    told = trained(name, SIDES[name], BATCH, saves, torch.float32)[1]
    return peak_bytes() - before, told


def distance(name: str) -> float:
    """In float64, at a small size, under the smallest plan."""
    plain, saved = (trained(name, 48, 4, saves, torch.float64)[0] for saves in (False, True))
    return max(float((saved[key] - value).abs().max()) for key, value in plain.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(SIDES))
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # Or glibc would keep freed tensors, as a GPU's allocator does not.
    met = []
    print("| Model | Plain, MB | Fitted, MB | Share | Largest difference in the state | Plan |")
    for name in parser.parse_args().models:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            (plain, _), (fitted, told) = (pool.apply(activation_bytes, (name, saves)) for saves in (False, True))
        error = distance(name)
        print(f"| {name} | {plain / 1e6:.0f} | {fitted / 1e6:.0f} | {fitted / plain:.2f} | {error:.0e} | {told} |")
        met.append(fitted <= plain / 3 and error < 1e-8)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
