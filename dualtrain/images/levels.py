"""Each channel's range, mean and spread, as whole numbers that add up alike in any order."""

from dataclasses import dataclass

import numpy as np

_WHITE = 65535


@dataclass(frozen=True)
class Levels:
    """The statistics of each channel's levels, on the scale of 16 bits."""

    pixels: int
    lows: list[int]
    highs: list[int]
    sums: list[int]
    squares: list[int]

    @classmethod
    def of(cls, image: np.ndarray) -> "Levels":
        """[height, width, channels]"""
        step, rows = _WHITE // np.iinfo(image.dtype).max, []
        for plane in np.moveaxis(image, 2, 0):
            counts = np.bincount(plane.ravel())
            values = np.flatnonzero(counts) * step
            counts = counts[counts > 0]
            rows.append([values[0], values[-1], counts @ values, counts @ values**2])
        return cls(image[..., 0].size, *np.array(rows).T.tolist())

    def __add__(self, other: "Levels") -> "Levels":
        lows, highs = list(map(min, self.lows, other.lows)), list(map(max, self.highs, other.highs))
        sums, squares = (
            list(map(int.__add__, *pair)) for pair in ((self.sums, other.sums), (self.squares, other.squares))
        )
        return Levels(self.pixels + other.pixels, lows, highs, sums, squares)

    def scales(self) -> dict[str, list[float]]:
        """Each channel's scale, from 0 to 1. A channel of a single level gets a span and a spread of 1."""
        count = self.pixels
        spreads = [
            (count * square - total**2) ** 0.5 / count for total, square in zip(self.sums, self.squares, strict=True)
        ]
        return {
            "low": [low / _WHITE for low in self.lows],
            "span": [(high - low) / _WHITE or 1.0 for low, high in zip(self.lows, self.highs, strict=True)],
            "mean": [total / count / _WHITE for total in self.sums],
            "std": [spread / _WHITE or 1.0 for spread in spreads],
        }
