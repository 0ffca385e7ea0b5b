"""The least work that fits each amount of memory, for steps that follow each other.

What a step keeps weighs on all later ones. A span of steps may instead be run twice, and keep only its output the first
time. The second time it is the same problem again, only shorter, so a table over spans and memory solves it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

LEVELS = 768
_GOLDEN = 0.6180339887


@dataclass(frozen=True)
class Option:
    """A way to take the steps from `start` until `stop`."""

    start: int
    stop: int
    kept: float
    work: float
    need: float | None
    """Its peak, beyond what earlier steps keep. None for a span that is run twice: `work` is then the first time's."""
    segment: Any = None


class Search:
    def __init__(self, options: list[Option], steps: int, most_bytes: float) -> None:
        self._unit, self._steps = max(most_bytes, 1) / (LEVELS - 1), steps
        self._starting = defaultdict[int, list[Option]](list)
        earliest = {steps: 0}
        for option in options:
            if (option.need or 0) > most_bytes:
                continue
            self._starting[option.start].append(option)
            if option.need is None:
                earliest[option.stop] = min(option.start, earliest.get(option.stop, steps))
        self._tables: dict[int, np.ndarray] = {}
        """By the end of a span: the least work from each start, at each level of memory."""
        self._spans: dict[tuple[int, int], np.ndarray] = {}
        for stop in sorted(earliest):
            self._fill(earliest[stop], stop)

    def least_bytes(self) -> float | None:
        fitting = np.flatnonzero(np.isfinite(self._tables[self._steps][0]))
        return fitting[0] * self._unit if len(fitting) else None

    def within(self, budget: float) -> list[tuple[Option, float]]:
        """The options to take, each with the bytes that earlier steps keep meanwhile."""
        return list(self._follow(0, self._steps, min(int(budget / self._unit + 1e-6), LEVELS - 1), 0))

    def _fill(self, first: int, stop: int) -> None:
        table = self._tables[stop] = np.full((stop + 1, LEVELS), np.inf, np.float32)
        table[stop] = 0
        after: dict[tuple[int, int], np.ndarray] = {}
        scratch = np.empty(LEVELS, np.float32)
        for start in reversed(range(first, stop)):
            row = table[start]
            for option in self._usable(start, stop):
                key = option.stop, self._levels(option, stop)
                if key not in after:
                    after[key] = np.concatenate([np.full(min(key[1], LEVELS), np.inf, np.float32), table[key[0]]])[
                        :LEVELS
                    ]
                if option.need is None:
                    np.minimum(row, np.add(self._twice(option), after[key], out=scratch), out=row)
                elif (least := self._least(option)) < LEVELS:
                    np.minimum(row[least:], after[key][least:] + np.float32(option.work), out=row[least:])

    def _twice(self, option: Option) -> np.ndarray:
        if (key := (option.start, option.stop)) not in self._spans:
            self._spans[key] = self._tables[option.stop][option.start] + np.float32(option.work)
        return self._spans[key]

    def _follow(self, start: int, stop: int, level: int, before: float) -> Iterator[tuple[Option, float]]:
        while start < stop:
            option = min(self._usable(start, stop), key=lambda each: self._work(each, stop, level))
            yield option, before
            if option.need is None:
                yield from self._follow(start, option.stop, level, before)
            start, level, before = option.stop, level - self._levels(option, stop), before + option.kept

    def _work(self, option: Option, stop: int, level: int) -> float:
        left = level - self._levels(option, stop)
        if left < 0 or (option.need is not None and self._least(option) > level):
            return np.inf
        own = self._twice(option)[level] if option.need is None else option.work
        return float(own) + float(self._tables[stop][option.stop, left])

    def _usable(self, start: int, stop: int) -> list[Option]:
        return [
            each for each in self._starting[start] if each.stop < stop or (each.stop == stop and each.need is not None)
        ]

    def _levels(self, option: Option, stop: int) -> int:
        """Rounded up or down in turn, so that many small steps add up to what they weigh."""
        return int(max(option.kept, 0) / self._unit + option.stop * _GOLDEN % 1) if option.stop < stop else 0

    def _least(self, option: Option) -> int:
        return max(0, math.ceil((option.need or 0) / self._unit))
