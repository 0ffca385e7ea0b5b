"""The bytes and hours of a pack, from a few of its images."""

import math
import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path

from dualtrain.errors import UserError
from dualtrain.units import format_bytes, format_seconds

_LEAST_TRIALS = 16


def trial_positions(positions: range, workers: int, least: int = _LEAST_TRIALS) -> list[int]:
    """Spread over the whole source, which is often sorted by site or camera. Enough to keep the workers busy."""
    count = min(len(positions), max(least, 2 * workers))
    return [positions[(2 * trial + 1) * len(positions) // (2 * count)] for trial in range(count)]


@dataclass(frozen=True)
class Projection:
    samples: int
    bytes: float
    margin_bytes: float
    """Two standard errors."""
    seconds: float

    @classmethod
    def from_trials(cls, trial_bytes: list[int], trial_seconds: float, samples: int) -> "Projection":
        count = len(trial_bytes)
        error = statistics.pstdev(trial_bytes) * math.sqrt((1 - count / samples) / count)
        return cls(
            samples, statistics.fmean(trial_bytes) * samples, 2 * error * samples, trial_seconds / count * samples
        )

    def announce(self, folder: Path, reusable_bytes: int) -> str:
        """Describe the size and time that are expected, or raise if the folder's disk can't hold it.

        `reusable_bytes` are on it already, and will be written over.
        """
        free = shutil.disk_usage(folder).free + reusable_bytes
        need = f"{self.samples:,} images to pack: about {format_bytes(self.bytes)}"
        if self.bytes - self.margin_bytes > free:
            raise UserError(
                f"{need}, and the disk of {folder} has {format_bytes(free)} free. Make room, or pack less with "
                f"--size, --quality, --bits 8 or --part 1/{min(self.samples, math.ceil(self.bytes / max(free, 1)))}."
            )
        tight = f" The disk may fill: {format_bytes(free)} are free." if self.bytes + self.margin_bytes > free else ""
        return f"{need} and {format_seconds(self.seconds)}.{tight}"
