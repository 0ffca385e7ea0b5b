"""The cheapest savings that fit a budget, at one micro-batch.

Blocks are traced one by one and added up, which is quick enough to search with. A trace of the whole step then
has the last word.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from dualtrain.memory.chunks import separable_front
from dualtrain.memory.savings import BLOCK, CHUNKS, KEEP, NORMS, Savings, Segment
from dualtrain.memory.trace import BlockCost, StepCost, Tracer

_CORRECTIONS = 5
_NEGLIGIBLE = 0.01
"""When no choice fits, a saving below this share of the peak is not worth its work."""


@dataclass(frozen=True)
class _Choice:
    rungs: tuple[str, ...]
    segments: frozenset[Segment] = frozenset()

    def with_rung(self, index: int, rung: str) -> "_Choice":
        return _Choice((*self.rungs[:index], rung, *self.rungs[index + 1 :]), self.segments)

    def toggling(self, segment: Segment) -> "_Choice":
        return _Choice(self.rungs, self.segments ^ {segment})


class Ladder:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._names = tracer, list(tracer.calls)
        self._costs: dict[tuple[int, str], BlockCost] = {}
        self._rungs = [self._offered(name) for name in self._names]
        self._segments = dict(self._find_segments())

    def climb(self, tensor_budget: int) -> tuple[Savings, StepCost]:
        """Savings that fit the budget or, if none do, the smallest."""
        choice, cost = _Choice((KEEP,) * len(self._names)), self._tracer.plain
        tried = {choice: cost}
        margin = 0
        for _ in range(_CORRECTIONS):
            if cost.peak_bytes <= tensor_budget or not self._names:
                break
            unexplained = cost.peak_bytes - max(self._simulate(choice)[0])
            if len(tried) > 1:
                margin += (cost.peak_bytes - tensor_budget) // 4
            choice = self._search(tensor_budget - unexplained - margin)
            if choice in tried:
                break
            cost = tried[choice] = self._tracer.step(self._savings(choice))
        best = min(tried, key=lambda option: (max(tried[option].peak_bytes, tensor_budget), tried[option].work))
        return self._savings(best), tried[best]

    def _search(self, budget: int) -> _Choice:
        """Lower the highest peak by the move that saves most per unit of work; then undo what is not needed."""
        choice = _Choice((KEEP,) * len(self._names))
        peaks, work = self._simulate(choice)
        while (top := max(peaks)) > budget:
            at, options = peaks.index(top), []
            for move in self._moves(choice, at):
                new_peaks, new_work = self._simulate(move)
                if new_peaks[at] < top and sorted(new_peaks, reverse=True) < sorted(peaks, reverse=True):
                    gain = top - max(new_peaks[at], budget)
                    options.append((gain / max(new_work - work, 1), move, new_peaks, new_work))
            if not options:
                break
            _, choice, peaks, work = max(options, key=lambda option: option[0])
        return self._relax(choice, budget if max(peaks) <= budget else int(max(peaks) * (1 + _NEGLIGIBLE)))

    def _relax(self, choice: _Choice, budget: int) -> _Choice:
        while True:
            moves = [choice.toggling(segment) for segment in sorted(choice.segments)]
            for index, rung in enumerate(choice.rungs):
                moves += [choice.with_rung(index, low) for low in self._rungs[index][: self._rungs[index].index(rung)]]
            fitting = [(work, move) for move in moves for peaks, work in [self._simulate(move)] if max(peaks) <= budget]
            work, best = min(fitting, key=lambda option: option[0], default=(math.inf, choice))
            if work > self._simulate(choice)[1]:
                return choice
            choice = best

    def _moves(self, choice: _Choice, at: int) -> Iterator[_Choice]:
        """Blocks before the peak can keep less. Only for the block at the peak do chunks make a difference."""
        for index in range(at + 1):
            rungs = self._rungs[index]
            for rung in rungs[rungs.index(choice.rungs[index]) + 1 :]:
                if index == at or rung not in CHUNKS:
                    yield choice.with_rung(index, rung)
        for segment, members in self._segments.items():
            if members[-1] < at and segment not in choice.segments:
                yield choice.toggling(segment)

    def _simulate(self, choice: _Choice) -> tuple[list[int], float]:
        """The activations' peak at each block, and the work of all."""
        ends = {self._segments[segment][-1]: self._segments[segment][0] for segment in choice.segments}
        costs = [self._cost(index, rung) for index, rung in enumerate(choice.rungs)]
        kept, kept_before, peaks, work = 0, [], [], 0.0
        for index, cost in enumerate(costs):
            kept_before.append(kept)
            peaks.append(kept + cost.peak_bytes)
            kept, work = kept + cost.kept_bytes, work + cost.work
            if index in ends:
                kept = kept_before[ends[index]] + cost.output_bytes
                work += sum(member.forward_work for member in costs[ends[index] : index + 1])
        return peaks, work

    def _cost(self, index: int, rung: str) -> BlockCost:
        if (index, rung) not in self._costs:
            self._costs[index, rung] = self._tracer.block(self._names[index], rung)
        return self._costs[index, rung]

    def _offered(self, name: str) -> list[str]:
        block = self._tracer.model.get_submodule(name)
        if isinstance(block, nn.Conv2d | nn.Linear):
            return [KEEP]  # It keeps only its input anyway.
        if self._tracer.target.traits.lazy:
            return [KEEP, BLOCK]  # A graph compiler fuses norms and activations, and slices its own way.
        return [KEEP, NORMS, BLOCK, *(CHUNKS if separable_front(block) else ())]

    def _find_segments(self) -> Iterator[tuple[Segment, list[int]]]:
        """Runs of about the square root of a Sequential's length, at which nesting keeps least."""
        positions = {name: index for index, name in enumerate(self._names)}
        for owner, module in self._tracer.model.named_modules():
            if not owner or type(module).forward is not nn.Sequential.forward:
                continue
            members = [positions.get(f"{owner}.{name}", -1) for name, _ in module.named_children()]
            length = max(4, math.isqrt(len(members)))
            for start in range(0, len(members) - 1, length):
                run = members[start : start + length]
                if run[0] >= 0 and run == list(range(run[0], run[0] + len(run))):
                    yield (owner, start, start + len(run)), run

    def _savings(self, choice: _Choice) -> Savings:
        blocks = {name: rung for name, rung in zip(self._names, choice.rungs, strict=True) if rung != KEEP}
        return Savings(blocks, tuple(sorted(choice.segments)))
