"""A recipe's result from a plain PyTorch loop. Of dualtrain it uses only the order of the samples."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from dualtrain.loading.sampler import SampleOrder
from tests.support.results import read_table
from tests.support.tiny import CLASSES


@dataclass
class Reference:
    weights: dict
    losses: list
    rates: list
    grad_norms: list
    """Before clipping."""
    scores: dict
    """The validation samples' probabilities, by id."""
    accuracy: float


def read_image(path):
    """[3, H, W] from 0 to 1."""
    pixels = np.atleast_3d(np.asarray(Image.open(path)))
    return torch.from_numpy(pixels / (255 if pixels.dtype == np.uint8 else 65535)).permute(2, 0, 1).expand(3, -1, -1)


def initial_model(recipe):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.run.seed)
        return timm.create_model(recipe.model.name, num_classes=len(CLASSES), **recipe.model.args)


def train_plainly(recipe, dtype=torch.float32, unreadable=()):
    """For `pack_tiny` data of the frame's size, with SGD or AdamW, and without augmentation or dropout."""
    train, folder = recipe.train, Path(recipe.data.path).parent
    model = initial_model(recipe).to(dtype)
    rows = read_table(folder / "labels.csv")
    config = getattr(model, "pretrained_cfg", {})
    mean, std = (torch.tensor(config.get(key, [0.5] * 3)).view(3, 1, 1) for key in ("mean", "std"))
    images = torch.stack([read_image(folder / "images" / row["image"]) for row in rows])
    counted = torch.ones(len(rows), dtype=dtype)
    images[list(unreadable)], counted[list(unreadable)] = 0, 0
    images = ((images - mean) / std).to(dtype)
    targets = torch.tensor([CLASSES.index(row["label"]) for row in rows])
    held_out = np.array([row["split"] == "val" for row in rows])

    for name in train.freeze or []:
        model.get_submodule(name).requires_grad_(False).eval()
    optimizer = _optimizer(model, train)
    order = SampleOrder(np.flatnonzero(~held_out), train.batch_size, recipe.run.seed)
    rates, losses, grad_norms = _rates(train, int((~held_out).sum()) // train.batch_size), [], []
    for step, rate in enumerate(rates):
        optimizer.zero_grad()
        before, moved, total = [buffer.clone() for buffer in model.buffers()], [], 0.0
        for group in torch.from_numpy(order.batch(step)).split(train.norm_batch):
            _set_buffers(model, before)
            each = F.cross_entropy(
                model(images[group]), targets[group], reduction="none", label_smoothing=train.label_smoothing
            )
            loss = (each * counted[group]).sum() / train.batch_size
            loss.backward()
            total += loss.item()
            moved.append([buffer.double().clone() for buffer in model.buffers()])
        _set_buffers(model, [torch.stack(versions).mean(0) for versions in zip(*moved, strict=True)])
        losses.append(total)
        if not math.isfinite(total):
            _set_buffers(model, before)
            continue
        grad_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip_grad or math.inf).item())
        for settings in optimizer.param_groups:
            settings["lr"] = rate
        optimizer.step()

    with torch.no_grad():
        scores = model.eval()(images[held_out]).softmax(1)
    ids = [row["image"] for row in rows if row["split"] == "val"]
    accuracy = (scores.argmax(1) == targets[held_out]).double().mean().item()
    return Reference(
        model.state_dict(), losses, rates, grad_norms, dict(zip(ids, scores.tolist(), strict=True)), accuracy
    )


def _set_buffers(model, values):
    for buffer, value in zip(model.buffers(), values, strict=True):
        buffer.copy_(value)


def _optimizer(model, train):
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": train.weight_decay},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0},
    ]
    if train.optimizer == "adamw":
        return torch.optim.AdamW(groups, **train.optimizer_args)
    assert train.optimizer == "sgd"
    return torch.optim.SGD(groups, momentum=0.9, nesterov=True)


def _rates(train, steps_per_epoch):
    warmup = round(train.warmup_epochs * steps_per_epoch)
    rest = train.epochs * steps_per_epoch - warmup
    rising = np.linspace(0, train.lr, warmup + 1)[1:]
    falling = train.lr * np.cos(np.linspace(0, np.pi / 2, rest, endpoint=False)) ** 2
    return [*rising.tolist(), *falling.tolist()]
