"""A decoder of segmentation_models_pytorch on any timm backbone's feature maps."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from dualtrain.errors import UserError
from dualtrain.models.heads import FeatureInfo

_REDUCTIONS = {"unet": (2, 4, 8, 16, 32), "fpn": (4, 8, 16, 32), "deeplabv3plus": (4, 16)}
"""Of the feature maps that each decoder takes."""
_UNET_CHANNELS, _TOKEN_CHANNELS = (256, 128, 64, 32, 16), 8
"""The second is what a plain ViT's tokens are narrowed to, for each pixel of a level's reduction."""
_STEM_CHANNELS = 16


class MaskDecoder(nn.Module):
    """Gives [N, classes, H, W]. A plain ViT's maps all have one size, so some are resized to form a pyramid."""

    def __init__(self, features: FeatureInfo, classes: int) -> None:
        super().__init__()
        settings = features.settings
        self._kind, self._reductions = settings.decoder, _REDUCTIONS[settings.decoder]
        is_plain = len(set(features.strides)) == 1
        self._sources = [_source(features.strides, each, self._reductions, is_plain) for each in self._reductions]
        self.wanted = sorted({each for each in self._sources if each is not None})
        """The places of the backbone's maps that `forward` takes."""
        channels = [_STEM_CHANNELS if each is None else features.channels[each] for each in self._sources]
        narrow = [
            min(own, _TOKEN_CHANNELS * at) if is_plain else own
            for own, at in zip(channels, self._reductions, strict=True)
        ]
        self.stem = _stem(features.image_channels) if None in self._sources else None
        self.narrowing = nn.ModuleList(
            nn.Conv2d(own, new, 1) if new < own else nn.Identity() for own, new in zip(channels, narrow, strict=True)
        )
        self.decoder, width = _decoder(settings.decoder, narrow)
        self.dropout = nn.Dropout2d(settings.dropout) if settings.dropout else nn.Identity()
        self.classifier = nn.Conv2d(width, classes, 1)

    def forward(self, feature_maps: list[Tensor], images: Tensor) -> Tensor:
        given: dict[int | None, Tensor] = dict(zip(self.wanted, feature_maps, strict=True))
        size, levels = images.shape[2:], []
        whole = [math.ceil(side / 32) * 32 for side in size]
        for source, reduction, narrowing in zip(self._sources, self._reductions, self.narrowing, strict=True):
            shape = [side // reduction for side in whole]
            levels.append(
                _resized(narrowing(self.stem(images) if self.stem and source is None else given[source]), shape)
            )
        if self._kind == "unet":  # It takes its output's size from a first level, which has no other use.
            levels = [levels[0].new_zeros(images.shape[0], 0, *whole), *levels]
        elif self._kind == "deeplabv3plus":  # It looks at the third level and the last.
            levels = [levels[0], levels[0], *levels]
        return _resized(self.classifier(self.dropout(self.decoder(levels))), list(size))


def _source(strides: list[int], reduction: int, reductions: tuple[int, ...], is_plain: bool) -> int | None:
    """The place of the backbone's map for one level of the pyramid. None where it has nothing so fine."""
    if reduction == reductions[-1]:
        return len(strides) - 1
    if is_plain:
        return None if reduction == 2 else max(0, len(strides) * (int(math.log2(reduction)) - 1) // 4 - 1)
    distances = [abs(math.log2(each / reduction)) for each in strides]
    if reduction == 2 and min(distances) > 0:
        return None
    return max(at for at, each in enumerate(distances) if each == min(distances))


def _stem(inputs: int) -> nn.Module:
    """Features at half the input's size, for a backbone that has none so fine. Thin structures need them."""
    return nn.Sequential(
        nn.Conv2d(inputs, _STEM_CHANNELS, 4, 2, 1, bias=False), nn.BatchNorm2d(_STEM_CHANNELS), nn.ReLU()
    )


def _resized(features: Tensor, size: list[int]) -> Tensor:
    return features if list(features.shape[2:]) == size else F.interpolate(features, size, mode="bilinear")


def _decoder(kind: str, channels: list[int]) -> tuple[nn.Module, int]:
    """The library's decoder, and the channels that it gives."""
    try:
        from segmentation_models_pytorch.decoders.deeplabv3.decoder import DeepLabV3PlusDecoder
        from segmentation_models_pytorch.decoders.fpn.decoder import FPNDecoder
        from segmentation_models_pytorch.decoders.unet.decoder import UnetDecoder
    except ImportError:
        raise UserError("Segmentation needs its decoders. Run: pip install 'dualtrain[segmentation]'") from None
    if kind == "unet":
        return UnetDecoder([0, *channels], _UNET_CHANNELS), _UNET_CHANNELS[-1]
    if kind == "fpn":
        return FPNDecoder(channels, dropout=0), 128
    return DeepLabV3PlusDecoder([0, 0, *channels], 5, 256, (6, 12, 18), 16, True, 0), 256
