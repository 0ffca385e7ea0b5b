"""The bootstrap over whole groups. A draw only says how often each block counts, so a thousand cost one product."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse, special

from dualtrain.evaluation.cases import Cases

_DRAWS = 2000
_MOST_BLOCKS = 512
"""More groups are dealt out to this many blocks. That leaves the variance as it is, and bounds the work."""
TAIL = 0.025


@dataclass(frozen=True)
class Interval:
    """A figure with its 95% interval. What the samples leave undefined is NaN."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Draws:
    blocks: np.ndarray
    """Each row's."""
    weights: np.ndarray
    """[draws, blocks]. The first counts each block once."""

    @classmethod
    def leaving_out(cls, blocks: np.ndarray) -> "Draws":
        """The jackknife's draws. The first holds every block, and each later one lacks one."""
        return cls(blocks, 1 - np.eye(blocks.max() + 2, blocks.max() + 1, -1, np.float32))

    @classmethod
    def bootstrap(cls, cases: Cases) -> "Draws":
        """The jackknife's draws, which measure skew, followed by draws with replacement."""
        jackknife = cls.leaving_out(cases.blocks(_MOST_BLOCKS))
        count = jackknife.weights.shape[1]
        picks = np.random.default_rng(0).integers(count, size=(_DRAWS, count)) + count * np.arange(_DRAWS)[:, None]
        drawn = np.bincount(picks.ravel(), minlength=_DRAWS * count).reshape(_DRAWS, count)
        return replace(jackknife, weights=np.vstack([jackknife.weights, drawn], dtype=np.float32))

    def of_rows(self, rows: np.ndarray | slice) -> "Draws":
        return replace(self, blocks=self.blocks[rows])

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Sum [rows, columns] over each draw, to [draws, columns]."""
        rows = len(self.blocks)
        owners = sparse.csc_matrix((np.ones(rows), self.blocks, np.arange(rows + 1)), (self.weights.shape[1], rows))
        return self.weights @ (owners @ values.astype(np.float64))

    def means(self, values: np.ndarray) -> np.ndarray:
        """The same, without the values that are NaN."""
        with np.errstate(invalid="ignore"):
            return self.sums(np.nan_to_num(values)) / self.sums(~np.isnan(values))

    def counts(self, codes: np.ndarray, size: int) -> np.ndarray:
        """[draws, size]: how many rows have each code."""
        cells = np.bincount(self.blocks * size + codes, minlength=self.weights.shape[1] * size)
        return self.weights @ cells.reshape(-1, size).astype(np.float32)


@dataclass(frozen=True)
class Estimate:
    value: float
    draws: np.ndarray
    """Its value in each of `Draws.bootstrap`."""

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.draws - other.draws)

    def gap(self, other: "Estimate") -> Interval:
        """The paired difference. Where few blocks tell the two apart, as a sign test has it, it holds 0."""
        difference = self - other
        interval = difference.interval()
        # What each block adds to it: its pseudo-value in the jackknife.
        left_out = difference.draws[1:-_DRAWS]
        shares = len(left_out) * difference.draws[0] - (len(left_out) - 1) * left_out
        telling = np.count_nonzero(~(np.abs(shares) <= 1e-6 * np.nanmax(np.abs([0, *shares]))))
        if 0.5**telling > TAIL and not math.isnan(interval.low):
            return Interval(interval.value, min(0.0, interval.low), max(0.0, interval.high))
        return interval

    def interval(self) -> Interval:
        """Corrected for bias and skew (BCa), and widened as by Student's t, which matters for few groups."""
        shifts = self.draws[1:] - self.draws[0]
        left_out, drawn = (part[np.isfinite(part)] for part in np.split(shifts, [-_DRAWS]))
        if len(left_out) < 2 or not len(drawn) or not math.isfinite(self.value):
            return Interval(self.value, math.nan, math.nan)
        count, influence = len(shifts) - _DRAWS, left_out.mean() - left_out
        skew = (influence**3).sum() / (6 * (influence**2).sum() ** 1.5 or 1)
        bias = special.ndtri(np.clip(np.mean(drawn < 0) + np.mean(drawn == 0) / 2, 0.1, 0.9))
        reach = bias + special.stdtrit(count - 1, np.array([TAIL, 1 - TAIL])) * math.sqrt(count / (count - 1))
        low, high = np.quantile(drawn, special.ndtr(bias + reach / np.maximum(1 - skew * reach, 0.1)))
        return Interval(self.value, self.value + min(0.0, float(low)), self.value + max(0.0, float(high)))
