"""The recipe's `augment` section."""

from typing import Literal

from pydantic import Field

from dualtrain.recipe.section import Section, chosen
from dualtrain.recipe.values import Chance, NamedList, ShareRange

MOST_BOXES = 8


class Augment(Section):
    crop_scale: ShareRange = chosen(
        (1.0, 1.0),
        "A random crop keeps this share of the area, and changes the aspect ratio by up to 4:3.",
    )
    flip: Literal["none", "horizontal", "vertical", "both"] = Field(
        "none", description="Mirror half of the images along these axes."
    )
    quarter_turns: bool = Field(False, description="Turn by 0, 90, 180 or 270 degrees. It needs a square frame.")
    rotate: float = Field(0, ge=0, le=180, description="Rotate by up to this many degrees either way.")
    shear: float = Field(0, ge=0, le=45, description="Shear by up to this many degrees.")
    zoom: float = Field(0, ge=0, lt=1, description="Enlarge or shrink by up to this share.")
    shift: float = Field(0, ge=0, le=0.5, description="Move by up to this share of the frame.")
    brightness: float = Field(0, ge=0, le=1, description="Change by up to this share.")
    contrast: float = Field(0, ge=0, le=1, description="Change by up to this share.")
    saturation: float = Field(0, ge=0, le=1, description="Change by up to this share.")
    hue: float = Field(0, ge=0, le=0.5, description="Turn the colours by up to this share of a circle.")
    gamma: Chance = Field(0, description="The chance that the levels are raised to a power.")
    gamma_limit: float = Field(1.5, gt=1, le=4, description="That power lies between 1 / this and this.")
    blur: Chance = Field(0, description="The chance of a Gaussian blur.")
    blur_sigma: float = Field(2, ge=0.5, le=8, description="Its largest sigma, in the frame's pixels.")
    sharpen: Chance = Field(0, description="The chance that edges are sharpened.")
    sharpen_amount: float = Field(1, gt=0, le=4, description="The most of the fine detail that is added again.")
    noise: Chance = Field(0, description="The chance of Gaussian noise.")
    noise_sigma: float = Field(0.05, gt=0, le=1, description="Its largest sigma, where white is 1.")
    elastic: Chance = Field(0, description="The chance of a smooth distortion.")
    elastic_shift: float = Field(0.02, gt=0, le=0.1, description="It moves a pixel by up to this share of the frame.")
    policy: Literal["none", "trivial", "rand"] = Field(
        "none", description="[TrivialAugment or RandAugment](augmenting.md#trivialaugment-and-randaugment)."
    )
    policy_chance: Chance = Field(1, description="The chance that it is applied to an image.")
    policy_ops: int = Field(2, ge=1, le=14, description="How many operations `rand` draws.")
    policy_magnitude: float = Field(9, ge=0, le=30, description="How strong they are, from 0 to 30.")
    erase: float = Field(0, ge=0, le=1, description="The chance that a box of 2 to 25% of the frame turns black.")
    erase_boxes: int = Field(
        1, ge=1, le=MOST_BOXES, description="So many boxes, each with that chance, and that many times smaller."
    )
    mixup: float = Field(0, ge=0, description="Blend pairs of samples, by a Beta distribution with this alpha.")
    cutmix: float = Field(0, ge=0, description="Swap a box between them, likewise. With both, half the pairs get each.")
    mix_chance: float = Field(1, ge=0, le=1, description="The chance that a pair is mixed.")
    custom: NamedList = Field([], description="Augmentations of [plugins](plugins.md), on the device.")
    transforms: NamedList = Field([], description="[Plugins' transforms](augmenting.md#on-the-host), on the host.")

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def endless(self) -> list[str]:
        """The keys that are set, other than the two that give an image only a few orientations."""
        return [key for key in self.model_dump(exclude_defaults=True) if key not in ("flip", "quarter_turns")]
