"""Finding the cheapest checkpoint policy that fits a budget.

The search adds up blocks, which is quick but leaves out what else is alive. A trace of the whole pass then has the last
word, and what it shows at each step goes into the next search.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from dualtrain.layers.blocks import layers_fused_with
from dualtrain.memory.apply.policy import BATCH_CHUNKS, BLOCK, CHANNEL_CHUNKS, NORMS, CheckpointPolicy, batch_chunk_size
from dualtrain.memory.solver.options import Options
from dualtrain.memory.solver.search import Option, Search
from dualtrain.memory.trace.segments import Segment
from dualtrain.memory.trace.tracer import PassCost, Tracer

Choice = list[tuple[Option, float]]
"""The options taken, each with the bytes that earlier steps keep meanwhile."""
MOST_NORMS = 24
"""In one segment that runs in batch chunks. Each costs about two passes."""
_TRACES, _SEARCHES_A_TRACE, _OPENINGS = 4, 3, 2
_MARGIN = 0.004
"""Of the budget, for the search's rounding."""
_NEGLIGIBLE = 0.01
"""When no choice fits, a gain below this share of all bytes is not worth its work."""
_CLOSE = 0.95
"""A plan that takes this much of the budget is not worth another search."""
_BOTTLENECK = 0.45
"""A block that takes this share of the smallest peak by itself is looked into."""
_FULL_CHUNK_BYTES = 2e9
"""A batch chunk that keeps this much fills a GPU, so a larger one only takes memory."""
_STRENGTH = (NORMS, BLOCK, *CHANNEL_CHUNKS, f"{BATCH_CHUNKS}1")


@dataclass(frozen=True)
class Candidate:
    """A policy, with the cost that a trace of the whole pass has shown."""

    policy: CheckpointPolicy
    cost: PassCost
    taken: tuple[Option, ...] = ()


def solve(tracer: Tracer, budget: int, other_bytes: int, most_norms: int = MOST_NORMS) -> Candidate:
    """Find the cheapest policy under which a pass fits the budget or, if none does, the smallest.

    `other_bytes` lie on the device beside the pass. The smallest policy does not depend on the budget, so a refusal
    names a figure that does fit.
    """
    if tracer.plain.peak_bytes <= budget:
        return Candidate(CheckpointPolicy(), tracer.plain)
    if fitting := _Solver(tracer, other_bytes, most_norms).within(budget):
        return fitting
    solver = _Solver(tracer, other_bytes, most_norms)
    finer = solver
    best = found = solver.smallest()
    for _ in range(_OPENINGS):
        if not (tight := set(finer.blocks_to_open(found))):
            break
        tracer = Tracer(tracer.subject, tracer.segments, {*tracer.opened, *tight})
        finer = _Solver(tracer, other_bytes, most_norms)
        if (found := finer.smallest()).cost.peak_bytes < best.cost.peak_bytes - finer.negligible(best.cost.peak_bytes):
            solver, best = finer, found
    fitting = solver.within(budget) if best.cost.peak_bytes < budget else None
    return fitting if fitting and fitting.cost.work < best.cost.work else best


class _Solver:
    def __init__(self, tracer: Tracer, other_bytes: int, most_norms: int) -> None:
        self._tracer, self._other_bytes = tracer, other_bytes
        self._options = Options(tracer, most_norms)
        self._unexplained = [0.0] * len(self._options.steps)
        self._tried = [Candidate(CheckpointPolicy(), tracer.plain)]
        self._least = 0.0
        """The smallest peak that a search has found."""

    def negligible(self, peak: float) -> float:
        return _NEGLIGIBLE * (peak + self._other_bytes)

    def within(self, budget: int) -> Candidate | None:
        margin = _MARGIN * budget
        for attempt in range(2 * _TRACES):
            if budget <= margin or not (chosen := self._checked(partial(self._choice_within, budget - margin))):
                break
            peak = self._try(chosen, lower=attempt == 0)
            if peak <= budget and (attempt or peak + self._other_bytes >= _CLOSE * (budget + self._other_bytes)):
                break
            if peak > budget and attempt:
                margin = 2 * margin + (peak - budget) / 2
        return self._cheapest(budget)

    def smallest(self) -> Candidate:
        for attempt in range(_TRACES):
            peak = self._try(self._checked(self._least_choice), lower=attempt == 0)
            if abs(peak - self._least) <= 3 * self.negligible(peak) or self._tried[-1] is self._tried[-2]:
                break
        least = min(candidate.cost.peak_bytes for candidate in self._tried)
        candidate = self._cheapest(int(least + self.negligible(least) / 2))
        assert candidate is not None
        return candidate

    def _try(self, chosen: Choice, lower: bool) -> int:
        taken = tuple(option for option, _ in chosen)
        policy = self._policy(taken)
        known = next((candidate for candidate in self._tried if candidate.policy == policy), None)
        self._tried.append(known or Candidate(policy, self._tracer.step(policy), taken))
        self._learn(chosen, self._options.peaks(self._tried[-1].cost), lower)
        return self._tried[-1].cost.peak_bytes

    def _cheapest(self, limit: int) -> Candidate | None:
        fitting = [candidate for candidate in self._tried if candidate.cost.peak_bytes <= limit]
        return self._widened(min(fitting, key=lambda candidate: candidate.cost.work), limit) if fitting else None

    def blocks_to_open(self, candidate: Candidate) -> Iterator[str]:
        """The blocks that make up most of the peak and are not chunked. Their layers may be checkpointed singly."""
        model, peak = self._tracer.subject.model, candidate.cost.peak_bytes
        steps = [(each, self._options.steps[each.start]) for each in candidate.taken if each.need is not None]
        tight = [(each, step.call) for each, step in steps if (each.need or 0) > _BOTTLENECK * peak]
        if not any(each.segment and batch_chunk_size(each.segment.strategy) for each, _ in tight):
            for _, call in tight:
                if (
                    call
                    and call.segment
                    and not call.segment.compiled
                    and list(model.get_submodule(call.name).children())
                ):
                    yield call.name

    def _checked(self, choose: Callable[[], Choice]) -> Choice:
        """Trace the segments that a search picks, and search again if their real cost differs."""
        searches = 0
        while True:
            chosen, searches = choose(), searches + 1
            picked = [option for option, _ in chosen if option.segment and option.segment.strategy != BLOCK]
            refused = {option.segment for option in picked if not self._works(option)}
            self._options.refused |= refused
            fresh = [self._options.measure(option.segment) for option in picked if option.segment not in refused]
            if not refused and (not any(fresh) or searches >= _SEARCHES_A_TRACE):
                return chosen

    def _choice_within(self, budget: float) -> Choice:
        search = self._search(budget)
        return [] if search.least_bytes() is None else search.within(budget)

    def _least_choice(self) -> Choice:
        most = 1.25 * self._least + self.negligible(self._least) if self._least else self._tracer.plain.peak_bytes / 8
        while (least := (search := self._search(most)).least_bytes()) is None or 0 < least < most / 2:
            most = 1.5 * most + 1 if least is None else 1.25 * least
        self._least = least
        return search.within(least + self.negligible(least))

    def _search(self, most: float) -> Search:
        options = [
            each if each.need is None else replace(each, need=each.need + self._unexplained[each.start])
            for each in self._options.all(most / 1.25)
        ]
        return Search(options, len(self._options.steps), most)

    def _works(self, option: Option) -> bool:
        segments, segment, steps = self._tracer.segments, option.segment, self._options.steps
        if batch_chunk_size(segment.strategy) and not segments.is_separable(segment):
            # A layer that works in place can't be chunked by itself, but may be within a larger segment.
            blocks = {index: steps[index].call for index in range(option.start, option.stop) if steps[index].cost}
            mixing = {
                i for i, call in blocks.items() if call and call.segment and not segments.is_separable(call.segment)
            }
            self._options.mixing |= mixing
            return False
        return segments.cost(segment) is not None and not (
            batch_chunk_size(segment.strategy) and self._cuts_a_fusion(segment)
        )

    def _cuts_a_fusion(self, segment: Segment) -> bool:
        model = self._tracer.subject.model
        inside = {module for name in segment.names for module in model.get_submodule(name).modules()}
        fusions = [
            {model.get_submodule(name), *layers_fused_with(model, name)} for name in self._tracer.subject.compiled
        ]
        return any(len(fusion) > 1 and fusion & inside and not fusion <= inside for fusion in fusions)

    def _learn(self, chosen: Choice, peaks: list[int], lower: bool) -> None:
        for option, before in chosen:
            if option.need is not None:
                error = max(peaks[option.start : option.stop]) - before - option.need
                self._unexplained[option.start] += error if lower and option.stop == option.start + 1 else max(error, 0)

    def _policy(self, taken: tuple[Option, ...]) -> CheckpointPolicy:
        """A module that is called several times takes the strongest of its strategies."""
        model = self._tracer.subject.model
        segments = sorted(
            (each.segment for each in taken if each.segment), key=lambda segment: _STRENGTH.index(segment.strategy)
        )
        cut = [
            model.get_submodule(name)
            for segment in segments
            if batch_chunk_size(segment.strategy)
            for name in segment.names
        ]
        inside = {module for outer in cut for module in outer.modules() if module is not outer}
        segments = [segment for segment in segments if model.get_submodule(segment.names[0]) not in inside]
        order = {name: calls[0].first for name, calls in self._tracer.calls.items()}
        segments.sort(key=lambda segment: order[segment.names[0]])
        blocks = {segment.names[0]: segment.strategy for segment in segments if len(segment.names) == 1}
        return CheckpointPolicy(
            blocks, runs=tuple((segment.names, segment.strategy) for segment in segments if len(segment.names) > 1)
        )

    def _widened(self, candidate: Candidate, limit: int) -> Candidate:
        """As many images at a time as there is room for, which takes fewer launches."""
        peaks, sizes = self._options.peaks(candidate.cost), {}
        for option in candidate.taken:
            if (
                option.segment
                and batch_chunk_size(option.segment.strategy)
                and (cost := self._tracer.segments.cost(option.segment))
            ):
                one, samples = max(cost.peak_bytes - cost.backward_start, 1), option.segment.arguments.samples
                room = min(limit - max(peaks[option.start : option.stop]), _FULL_CHUNK_BYTES - one)
                count = -(-samples // min(1 + max(int(room / one), 0), (samples + 1) // 2))
                sizes[option.segment.names] = f"{BATCH_CHUNKS}{-(-samples // count)}"
        blocks = {name: sizes.get((name,), own) for name, own in candidate.policy.blocks.items()}
        policy = CheckpointPolicy(
            blocks,
            runs=tuple((names, sizes.get(names, own) if own != BLOCK else own) for names, own in candidate.policy.runs),
        )
        if policy == candidate.policy:
            return candidate
        wider = Candidate(policy, self._tracer.step(policy), candidate.taken)
        return wider if wider.cost.peak_bytes <= limit else candidate
