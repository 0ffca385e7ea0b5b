"""`pack`'s settings for what is no photograph: channels as data, and whole slides."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dualtrain.errors import UserError, shortened

MAX_CHANNELS, MAX_TILES = 32, 10_000
WINDOWS = {"brain": (40, 80), "subdural": (80, 200), "soft": (40, 400), "lung": (-600, 1500), "bone": (600, 2800)}
Pairs = tuple[tuple[float, float], ...]
PairsLike = str | Sequence[Any]


@dataclass(frozen=True)
class Bands:
    """An image's channels are kept as numbers, with no meaning as colours or transparency."""

    chosen: tuple[int, ...] = ()
    """Counted from 1. Empty for all."""
    count: int | None = None
    """How many a file has, if all are kept. `pack` fills it in."""
    range: Pairs = ()
    """The values that become the lowest and the highest level: one pair, or one for each channel."""
    windows: Pairs = ()
    """Each a centre and a width."""
    neighbours: int = 0
    """Slices on either side."""
    files: tuple[str, ...] = ()
    """Paths built from columns, where each channel has a file."""
    alpha: Literal["channel", "mask"] | None = None
    """With `channel`, a file without an alpha channel gets an opaque one. With `mask`, an alpha channel beyond the
    `count` only marks the valid pixels. With None, it is a channel like any other."""
    rescaled: bool = False
    """A GeoTIFF's scale and offset are applied before the range."""

    def __post_init__(self) -> None:
        for name in ("chosen", "files", "range", "windows"):  # From JSON, they are lists.
            cells = getattr(self, name)
            object.__setattr__(self, name, tuple(tuple(each) if isinstance(each, list) else each for each in cells))
        for valid, fault in (
            (min(self.chosen, default=1) >= 1, "--channels counts from 1"),
            (len(set(self.chosen)) == len(self.chosen), "--channels names one twice"),
            (not (self.range and self.windows), "--range and --windows each map the values: give one"),
            (all(low < high for low, high in self.range), "--range takes the lower value first, as in -1000:3000"),
            (all(width > 1 for _, width in self.windows), "--windows takes a centre and a width above 1, as in 40:80"),
            (type(self.neighbours) is int and self.neighbours >= 0, "--neighbours takes a count of slices"),
            (self.stored <= MAX_CHANNELS, f"That gives {self.stored} channels, and the limit is {MAX_CHANNELS}"),
        ):
            if not valid:
                raise UserError(f"{fault}.")

    @property
    def stored(self) -> int:
        return (len(self.chosen) or self.count or 1) * (len(self.windows) or 1) * (2 * self.neighbours + 1)

    @property
    def options(self) -> str:
        """The options of `pack` that give the same levels."""
        texts = {"channels": ",".join(map(str, self.chosen)) or "all", "neighbours": self.neighbours}
        texts |= {name: ",".join(f"{a!r}:{b!r}" for a, b in getattr(self, name)) for name in ("range", "windows")}
        return " ".join(f"--{name}={text}" for name, text in texts.items() if text)


@dataclass(frozen=True)
class Tiling:
    mpp: float
    """Micrometres per pixel of a tile."""
    size: int = 256
    most: int = MAX_TILES
    assumed_mpp: float | None = None
    """Of a slide that does not give its own."""

    def __post_init__(self) -> None:
        for option, value in (
            ("--mpp", self.mpp),
            ("--assumed-mpp", 1 if self.assumed_mpp is None else self.assumed_mpp),
        ):
            if not isinstance(value, int | float) or not 0.01 <= value <= 100:
                raise UserError(f"{option} {value} is not a scale: give micrometres per pixel, from 0.01 to 100.")
        for option, count, least, most in (
            ("--tile-size", self.size, 8, 4096),
            ("--max-tiles", self.most, 1, MAX_TILES),
        ):
            if type(count) is not int or not least <= count <= most:
                raise UserError(f"{option} takes {least} to {most:,}.")


def parse_pairs(given: PairsLike | None, option: str) -> Pairs:
    """Read pairs from `40:80,brain`, from one pair, or from a list of pairs and names."""
    if given is None:
        return ()
    entries = list(given.split(",") if isinstance(given, str) else given)
    names = WINDOWS if option == "--windows" else {}
    try:
        if all(isinstance(each, int | float) for each in entries):
            entries = [entries]
        texts = (
            names.get(each.strip().lower()) or re.split("[:/]", each) if isinstance(each, str) else each
            for each in entries
        )
        pairs = tuple((float(one), float(other)) for one, other in texts)
    except (ValueError, TypeError):
        pairs = ()
    if not pairs or not all(math.isfinite(each) for pair in pairs for each in pair):
        form = f"CENTRE:WIDTH or {', '.join(names)}" if names else "LOW:HIGH or auto"
        raise UserError(f"{option} is {shortened(str(given))!r}: expected {form}, with commas between several.")
    return pairs
