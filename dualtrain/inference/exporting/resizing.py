"""What `pack` and the loader do to an image's size, as operators that take any size and can be exported."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dualtrain.loading.cropping import Cropping
from dualtrain.transforms.resample import centred, interpolation


@dataclass(frozen=True)
class Resizer:
    cropping: Cropping
    box: tuple[int, int] | None
    """What `pack` fits an image into."""
    bits: int
    decoded_for: tuple[Cropping, ...]
    """Those of all models that share the decoded image, which is fine enough for each."""

    def __call__(self, pixels: Tensor, sizes: Tensor) -> Tensor:
        """From [N, H, W, C], of which each image fills float64 `sizes` [N, 2], to [N, C, *image_size] from 0 to 1."""
        images, image_size = pixels.permute(0, 3, 1, 2).float(), self.cropping.size
        if self.box:
            images, sizes = self._shrunk(images, sizes)
        if self.box is None or min(each.reductions(np.array([self.box]))[0] for each in self.decoded_for) > 1:
            images, sizes = self._reduced(images, sizes)
        sizes = sizes.float()
        windows = centred(sizes, image_size, self.cropping.fit)
        for axis in (1, 0):
            weights = interpolation(
                windows[:, axis], windows[:, axis + 2], sizes[:, axis], image_size[axis], images.shape[3]
            )
            images = weights[:, None] @ images.transpose(2, 3)
        return images / (2**self.bits - 1)

    def _shrunk(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        assert self.box is not None
        scale = torch.minimum(self.box[0] / sizes[:, :1], self.box[1] / sizes[:, 1:]).clamp(max=1)
        fitted = (sizes * scale).round().clamp(min=1)
        if not _pillow_turns_tall_images():
            return self._bicubic(images, sizes, fitted), fitted
        lost = sizes - fitted
        tall = lost[:, :1] > 2 * lost[:, 1:]
        turned = (torch.where(tall, each.flip(1), each) for each in (sizes, fitted))
        return _turned_where(tall, self._bicubic(_turned_where(tall, images), *turned)), fitted

    def _bicubic(self, images: Tensor, sizes: Tensor, fitted: Tensor) -> Tensor:
        """As Pillow's filter, across and then down. For 8 bits it rounds its weights to 22, and each pass's result."""
        for axis in (1, 0):
            size, stride = sizes[:, axis, None, None], (sizes / fitted)[:, axis, None, None]
            centres, sources = (_up_to(fitted[:, axis])[:, None] + 0.5) * stride, torch.arange(images.shape[3]) + 0.5
            x = ((sources - centres) / stride).abs()
            weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
            weights = weights * ((x < 2) & (sources < size))
            weights = weights / weights.sum(2, keepdim=True).clamp(min=1e-3)
            weights = (weights * 2**22).round() / 2**22 if self.bits == 8 else weights
            images = weights[:, None] @ images.transpose(2, 3).double()
            if self.bits == 8 or axis == 0:
                images = (images + 0.5).floor().clamp(0, 2**self.bits - 1)
        return images.float()

    def _reduced(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """As `Cropping.reductions`, and the averaging of whole pixels by which a PNG is decoded smaller."""
        spares = []
        for cropping in self.decoded_for:
            (height, width), pick = cropping.size, torch.maximum if cropping.fit == "pad" else torch.minimum
            spares.append(pick(sizes[:, :1] / height, sizes[:, 1:] / width) * cropping.augment.crop_scale[0] ** 0.5)
        spare = reduce(torch.minimum, spares)
        factor = (1 + (spare >= 2).long() + 2 * (spare >= 4).long() + 4 * (spare >= 8).long()).double()
        sums, counts = images.long(), []
        for axis in (1, 0):
            size = sizes[:, axis, None]
            starts = _up_to((size / factor).ceil()) * factor
            starts, stops = torch.minimum(starts, size).long(), torch.minimum(starts + factor, size).long()
            totals = F.pad(sums.cumsum(3), (1, 0))
            before, after = (
                totals.gather(3, each[:, None, None].expand(*totals.shape[:3], -1)) for each in (starts, stops)
            )
            sums = (after - before).transpose(2, 3)
            counts.append((stops - starts).clamp(min=1))
        count = (counts[1][:, :, None] * counts[0][:, None])[:, None]
        # Pillow divides 8 bits by a multiplication, whose factor is rounded down.
        sums = sums + count // 2
        means = sums * (torch.full_like(count, 2**24) // count) // 2**24 if self.bits == 8 else sums // count
        return means.float(), sizes / factor


def _pillow_turns_tall_images() -> bool:
    """Newer versions shrink one down first, and then across. That rounds and clips otherwise."""
    tall = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 12), dtype=np.uint8))
    return tall.resize((4, 20)) != tall.resize((4, 60)).resize((4, 20))


def _turned_where(turns: Tensor, images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    side: Any = torch.sym_max(height, width)
    square = F.pad(images, (0, side - width, 0, side - height))
    return torch.where(turns[..., None, None], square.transpose(2, 3), square)


def _up_to(counts: Tensor) -> Tensor:
    """0, 1 and so on, for the largest of them."""
    most = counts.max().long().item()
    torch._check(most >= 1)
    return torch.arange(most).double()
