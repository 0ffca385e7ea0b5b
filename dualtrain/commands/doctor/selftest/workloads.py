"""Generated images, and the recipes that train on them."""

import io
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dualtrain.recipe.loading import load_recipe
from dualtrain.recipe.schema import Hardware, Recipe

SMALL_SIDE = 32
# Its activation is smooth, so that rounding can't flip a unit and set two runs apart.
_SMALL_MODEL = {"name": "resnet18", "args": {"layers": [1, 1, 0, 0], "channels": [32] * 4, "act_layer": "silu"}}
_DISTINCT_IMAGES = 12


@dataclass(frozen=True)
class Workloads:
    folder: Path
    hardware: Hardware
    devices: int
    accelerated: bool
    """Without a GPU or TPU, the large runs are small too."""

    def small(self, name: str, **hardware: Any) -> Recipe:
        """Two epochs of two steps, with accumulation and recomputation, and with norms that span two devices."""
        batch = 4 * max(2, self.devices)
        train = {"image_size": SMALL_SIDE, "batch_size": batch, "norm_batch": 4, "epochs": 2, "lr": 0.05}
        keys = {"model": _SMALL_MODEL, "augment": {"rotate": 15, "flip": "both", "brightness": 0.2}, "train": train}
        return self._recipe(name, 2 * batch, 48, keys, {"precision": "fp32", "memory": "min", "workers": 1} | hardware)

    def large(self, name: str, side: int | None = None, **hardware: Any) -> Recipe:
        stored, each, steps, epochs = (1024, 8, 4, 30) if self.accelerated else (384, 2, 7, 1)
        batch = each * self.devices
        train = {"image_size": side or stored, "batch_size": batch, "norm_batch": each, "epochs": epochs, "lr": 1e-3}
        keys = {"model": {"name": "resnet50"} if self.accelerated else _SMALL_MODEL, "train": train}
        return self._recipe(name, steps * batch, stored, keys, hardware)

    def _recipe(self, name: str, samples: int, side: int, keys: dict[str, Any], hardware: dict[str, Any]) -> Recipe:
        images = self.folder / f"{samples}-of-{side}.tar"
        if not images.exists():
            _write_images(images, samples, side)
        own = {"trial": False, "cache_dir": str(self.folder / "cache")}
        content = keys | {
            "data": {"path": str(images), "validation": None},
            "hardware": self.hardware.model_dump(exclude_defaults=True) | own | hardware,
            "run": {"dir": str(self.folder / name), "report": False, "log_every": 4 if self.accelerated else 1},
        }
        return load_recipe(content, {"model.pretrained": False, "train.optimizer": "sgd"})


def _write_images(path: Path, count: int, side: int) -> None:
    random, encoded = np.random.default_rng(0), []
    for _ in range(_DISTINCT_IMAGES):
        coarse = Image.fromarray(random.integers(0, 256, (side // 6, side // 6, 3), np.uint8))
        coarse.resize((side, side)).save(file := io.BytesIO(), "JPEG", quality=85)
        encoded.append(file.getvalue())
    with tarfile.open(path, "w") as tar:
        for index in range(count):
            entry, data = tarfile.TarInfo(f"{'abc'[index % 3]}/{index}.jpg"), encoded[index % len(encoded)]
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
