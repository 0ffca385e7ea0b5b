"""A traced pass as a row of steps, and the strategies that each step or span of steps could take.

A strategy's cost is estimated from the plain block's until the search has picked it. Only then is it traced.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from torch import nn

from dualtrain.memory.apply.channel_chunking import separable_front
from dualtrain.memory.apply.policy import BATCH_CHUNKS, BLOCK, CHANNEL_CHUNKS, NORMS
from dualtrain.memory.solver.search import Option
from dualtrain.memory.trace.call_graph import Call, find_chains
from dualtrain.memory.trace.segments import Segment, SegmentCost, batch_norms, work_in_batch_chunks
from dualtrain.memory.trace.tracer import PassCost, Tracer

_TIGHT = 0.75
"""Only a block that takes this share of the peak by itself is worth the launches of channel chunks."""
_MOST_SPANS = 48
"""In a longer chain, runs start and end only at this many places. The search's time grows with its cube."""


@dataclass
class Step:
    """A block, or the code between two."""

    time: int
    kept: float = 0
    need: float = 0
    forward_work: float = 0
    work: float = 0
    call: Call | None = None

    @property
    def cost(self) -> SegmentCost | None:
        return self.call.cost if self.call and self.call.cost and not self.call.cost.passes_on else None


def _is_deep(cost: SegmentCost) -> bool:
    return cost.learns and cost.kept_bytes > cost.results.bytes / 4


class Options:
    def __init__(self, tracer: Tracer, most_norms: int) -> None:
        """Nothing with more BatchNorm layers than `most_norms` runs in batch chunks."""
        self._tracer, self._model, self._most_norms = tracer, tracer.subject.model, most_norms
        self._lazy = tracer.subject.device.lazy
        self._times = sorted(tracer.busy | {0})
        self.steps = [Step(time) for time in self._times]
        self._weigh(tracer.plain)
        once = {name for name, calls in tracer.calls.items() if len(calls) == 1}
        calls, chains = find_chains(tracer.root, tracer.busy, once)
        self._norms, self._weights = self._totals()
        self._spans = [
            [call] for call in calls if call.name in tracer.calls and not call.cost and call is not tracer.root
        ]
        for chain in chains:
            edges = sorted({*range(0, len(chain), -(-len(chain) // _MOST_SPANS)), len(chain)})
            self._spans += [chain[start:stop] for start in edges for stop in edges if stop - start > 1]
        self._spans = [span for span in self._spans if span[0].repeats and span[0].leaves_inputs]
        self._measured: dict[Any, SegmentCost | None] = {}
        self.refused: set[Segment] = set()
        self.mixing: set[int] = set()
        """The steps that are known to mix their samples."""

    def peaks(self, cost: PassCost) -> list[int]:
        peaks = [0] * len(self.steps)
        for time, peak in cost.peaks.items():
            peaks[self._index(time)] = max(peaks[self._index(time)], peak)
        return peaks

    def measure(self, segment: Segment) -> bool:
        """Trace a segment, whose cost then counts for all that look alike. True if it was not known before."""
        key = self._tracer.segments.key(segment)
        known, self._measured[key] = key in self._measured, self._tracer.segments.cost(segment)
        return not known

    def all(self, aim: float) -> list[Option]:
        """`aim` is about the peak that they are for."""
        options = [Option(i, i + 1, step.kept, step.work, step.need) for i, step in enumerate(self.steps)]
        for index, step in enumerate(self.steps):
            if step.call and step.call.segment and step.cost and step.call.repeats and step.call.leaves_inputs:
                options += self._of_block(index, step, step.call, step.call.segment, step.cost, aim)
        for span in self._spans:
            options += self._of_span(span)
        return [option for option in options if option.segment not in self.refused]

    def _index(self, time: int) -> int:
        return bisect_right(self._times, time) - 1

    def _weigh(self, plain: PassCost) -> None:
        blocks = [call for call in self._tracer.root.walk() if call.cost]
        for call in blocks:
            self.steps[self._index(call.first)].call = call
        for time, work in plain.works.items():
            self.steps[self._index(time)].work += work
            self.steps[self._index(time)].forward_work += plain.forward_works.get(time, 0)
        for stored in plain.kept:
            self.steps[self._index(stored.born)].kept += stored.size
        before = accumulate([step.kept for step in self.steps], initial=0)
        for step, peak, earlier in zip(self.steps, self.peaks(plain), before, strict=False):
            step.need = max(peak - earlier, 0)
        # A block that is recomputed keeps inputs that the plain one may drop.
        inputs = {each for call in blocks if call.cost and _is_deep(call.cost) for each in call.inputs}
        for stored in inputs.difference(plain.kept):
            self.steps[self._index(stored.born)].kept += stored.size

    def _totals(self) -> tuple[list[int], list[int]]:
        """Before each step, the count of norms and the bytes of trained weights."""
        modules = [self._model.get_submodule(step.call.name) if step.call else nn.Module() for step in self.steps]
        weights = (sum(p.nbytes for p in module.parameters() if p.requires_grad) for module in modules)
        return list(accumulate(map(batch_norms, modules), initial=0)), list(accumulate(weights, initial=0))

    def _of_block(
        self, index: int, step: Step, call: Call, original: Segment, plain: SegmentCost, aim: float
    ) -> Iterator[Option]:
        def option(strategy: str, kept: float, peak: float, work: float) -> Option:
            segment = replace(
                original, strategy=strategy, compiled=original.compiled and strategy not in CHANNEL_CHUNKS
            )
            if cost := self._measured.get(self._tracer.segments.key(segment)):
                kept, peak, work = cost.kept_bytes, cost.peak_bytes, cost.work
            beyond = step.kept - plain.kept_bytes, step.work - plain.work, step.need - plain.peak_bytes
            return Option(index, index + 1, beyond[0] + kept, beyond[1] + work, beyond[2] + peak, segment)

        block, forward = self._model.get_submodule(call.name), plain.forward_work
        shared = len(self._tracer.calls[call.name]) > 1 and next(block.parameters(), None) is None
        if shared:
            return
        if plain.learns and plain.kept_bytes:
            yield option(BLOCK, 0, plain.peak_bytes, plain.work + forward)
        if self._lazy:  # A graph compiler fuses norms and activations, and slices its own way.
            return
        if plain.learns and (plain.product_bytes < plain.kept_bytes or original.compiled):
            kept = min(plain.product_bytes, 0.6 * plain.kept_bytes)
            again = plain.product_bytes if original.compiled else max(forward - plain.product_work, 0.2 * forward)
            yield option(NORMS, kept, plain.peak_bytes, plain.work + again)
        if plain.learns and step.need + original.arguments.bytes > _TIGHT * aim and separable_front(block):
            for strategy, count in list(CHANNEL_CHUNKS.items())[: 2 if original.arguments.samples > 2 else None]:
                yield option(
                    strategy, 0, plain.peak_bytes * (0.4 + 0.6 / count), plain.work + (2 + count / 20) * forward
                )
        yield from self._in_batch_chunks([call], index, index + 1, step.kept - plain.kept_bytes)

    def _of_span(self, span: list[Call]) -> Iterator[Option]:
        start, stop = bisect_right(self._times, span[0].first - 1), bisect_right(self._times, span[-1].last)
        steps = self.steps[start:stop]
        if steps and span[0].segment:
            inside = sum(step.kept for step in steps)
            kept = min(span[-1].output_bytes, inside)
            if kept < inside:
                segment = replace(span[0].segment, names=tuple(call.name for call in span), strategy=BLOCK)
                yield Option(start, stop, kept, sum(step.forward_work for step in steps), None, segment)
            yield from () if self._lazy else self._in_batch_chunks(span, start, stop, kept)

    def _in_batch_chunks(self, span: list[Call], start: int, stop: int, kept: float) -> Iterator[Option]:
        original, norms, steps = span[0].segment, self._norms[stop] - self._norms[start], self.steps[start:stop]
        if not original or original.arguments.samples < 2 or norms > self._most_norms:
            return
        if self.mixing.intersection(range(start, stop)):
            return
        segment = replace(
            original, names=tuple(call.name for call in span), strategy=f"{BATCH_CHUNKS}1", compiled=False
        )
        around = max(0, min((step.need - step.cost.peak_bytes for step in steps if step.cost), default=0))
        _, work = work_in_batch_chunks(
            sum(step.forward_work for step in steps), sum(step.work for step in steps), norms
        )
        if self._measured and (cost := self._measured.get(self._tracer.segments.key(segment))):
            peak, kept = float(cost.peak_bytes), kept + cost.kept_bytes
        else:
            before = accumulate((step.kept for step in steps), initial=0)
            plain = max(earlier + step.need for earlier, step in zip(before, steps, strict=False)) - around
            whole = span[-1].output_bytes + sum(
                shape.bytes for shape in original.arguments.shapes if shape.requires_grad
            )
            peak = whole + 1.2 * plain / original.arguments.samples + 2 * (self._weights[stop] - self._weights[start])
        yield Option(start, stop, kept, work, around + peak, segment)
