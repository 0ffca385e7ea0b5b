"""The bare step and a typical notebook's loop: `plain bare|notebook HEAT`. Lightning's entry shares their parts."""

import csv
import math
import sys
from collections.abc import Iterable
from itertools import islice, repeat
from pathlib import Path

import timm
import torch
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.race.heat import Heat
from benchmarks.race.workloads import CROP_SCALE, LR, SMOOTHING, WEIGHT_DECAY

Batches = Iterable[tuple[Tensor, Tensor]]
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": None}


def build_model(heat: Heat) -> nn.Module:
    torch.manual_seed(heat.seed)
    torch.backends.cudnn.benchmark = not heat.memory_bytes
    model = timm.create_model(heat.workload.model, heat.workload.is_job, num_classes=heat.workload.classes)
    if heat.memory_bytes:
        model.set_grad_checkpointing()
    model.to(heat.device, memory_format=torch.channels_last)
    if heat.compile:
        model.compile()
    return model


def build_optimizer(heat: Heat, model: nn.Module) -> tuple[torch.optim.AdamW, torch.optim.lr_scheduler.LambdaLR]:
    optimizer = torch.optim.AdamW(param_groups_weight_decay(model, WEIGHT_DECAY), LR, fused=True)
    warm, total = heat.workload.steps, heat.workload.steps * heat.workload.epochs

    def share(step: int) -> float:
        return (step + 1) / warm if step < warm else (1 + math.cos(math.pi * (step - warm) / max(1, total - warm))) / 2

    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, share)


def build_loader(heat: Heat, split: str) -> DataLoader:
    size, trains = heat.workload.size, split == "train"
    steps = [transforms.RandomResizedCrop(size, CROP_SCALE), transforms.RandomHorizontalFlip()]
    steps = steps if trains else [transforms.Resize(size), transforms.CenterCrop(size)]
    steps += [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    return DataLoader(
        datasets.ImageFolder(Path(heat.data) / split, transforms.Compose(steps)),
        heat.workload.micro_batch,
        shuffle=trains,
        drop_last=trains,
        num_workers=min(heat.cores, 16),
        pin_memory=heat.device == "cuda",
        persistent_workers=True,
    )


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, labels, label_smoothing=SMOOTHING)


def write_results(heat: Heat, model: nn.Module, predicted: Tensor, labels: Tensor) -> None:
    """The weights, the predictions, and the accuracy where timm's train.py puts it."""
    run = Path(heat.out) / "run"
    run.mkdir(exist_ok=True)
    torch.save(model.state_dict(), run / "weights.pt")
    with (run / "predictions.csv").open("w") as file:
        csv.writer(file).writerows(enumerate(predicted.tolist()))
    (run / "summary.csv").write_text(f"eval_top1\n{100 * (predicted.cpu() == labels.cpu()).float().mean():.2f}\n")


def train(heat: Heat, model: nn.Module, batches: Batches, validation: Batches | None) -> None:
    workload, dtype = heat.workload, _DTYPES[heat.precision]
    optimizer, schedule = build_optimizer(heat, model)
    scaler = torch.amp.GradScaler(enabled=heat.precision == "fp16")

    def forward(images: Tensor) -> Tensor:
        with torch.autocast(heat.device, dtype, enabled=dtype is not None):
            return model(images.to(heat.device, non_blocking=True).contiguous(memory_format=torch.channels_last))

    for _ in range(workload.epochs):
        stream = iter(batches)
        model.train()
        for _ in range(workload.steps):
            for images, labels in islice(stream, workload.passes):
                loss = loss_of(forward(images).float(), labels.to(heat.device, non_blocking=True))
                scaler.scale(loss / workload.passes).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
        if validation is not None:
            model.eval()
            with torch.inference_mode():
                pairs = [(forward(images).argmax(1), labels) for images, labels in validation]
            write_results(heat, model, *map(torch.cat, zip(*pairs, strict=True)))


def bare(heat: Heat) -> None:
    """The model's work alone, validation included, on a batch that is already on the device."""
    model = build_model(heat)
    size, count = heat.workload.size, heat.workload.micro_batch
    images = torch.randn(count, 3, size, size, device=heat.device).contiguous(memory_format=torch.channels_last)
    labels = torch.arange(count, device=heat.device) % 2
    unseen = len(list(Path(heat.data).glob("val/*/*")))
    validation = [(images[: unseen - start], labels[: unseen - start]) for start in range(0, unseen, count)]
    train(heat, model, repeat((images, labels)), validation or None)
    (Path(heat.out) / "run/summary.csv").unlink(missing_ok=True)  # Noise has no accuracy.


def notebook(heat: Heat) -> None:
    validation = build_loader(heat, "val") if heat.workload.is_job else None
    train(heat, build_model(heat), build_loader(heat, "train"), validation)


if __name__ == "__main__":
    {"bare": bare, "notebook": notebook}[sys.argv[1]](Heat.from_json(sys.argv[2]))
