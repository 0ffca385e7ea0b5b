"""The cheapest savings that fit a budget.

The search adds up blocks, which is quick but leaves out what else is alive. A trace of the whole pass then has the last
word, and what it shows at each step goes into the next search.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from dualtrain.memory.options import Options
from dualtrain.memory.pieces import Piece
from dualtrain.memory.savings import BLOCK, CHUNKS, NORMS, PARTS, Savings, part_size
from dualtrain.memory.search import Option, Search
from dualtrain.memory.trace import PassCost, Tracer
from dualtrain.models.blocks import layers_fused_with

Choice = list[tuple[Option, float]]
"""The options taken, each with the bytes that earlier steps keep meanwhile."""
MOST_NORMS = 24
"""In one piece that runs in parts. Each costs about two passes."""
_TRACES, _SEARCHES_A_TRACE, _OPENINGS = 4, 3, 2
_MARGIN = 0.004
"""Of the budget, for the search's rounding."""
_NEGLIGIBLE = 0.01
"""When no choice fits, a saving below this share of all bytes is not worth its work."""
_CLOSE = 0.95
"""A plan that takes this much of the budget is not worth another search."""
_BOTTLENECK = 0.45
"""A block that takes this share of the smallest peak by itself is looked into."""
_FULL_PART_BYTES = 2e9
"""A part that keeps this much fills a GPU, so a larger one only takes memory."""
_STRENGTH = (NORMS, BLOCK, *CHUNKS, f"{PARTS}1")


@dataclass(frozen=True)
class Rung:
    savings: Savings
    cost: PassCost
    taken: tuple[Option, ...] = ()


def climb(tracer: Tracer, budget: int, other_bytes: int, most_norms: int = MOST_NORMS) -> Rung:
    """Savings under which the pass fits the budget or, if none do, the smallest. `other_bytes` lie beside it.

    The smallest does not depend on the budget, so a refusal names a figure that does fit.
    """
    if tracer.plain.peak_bytes <= budget:
        return Rung(Savings(), tracer.plain)
    if fitting := _Ladder(tracer, other_bytes, most_norms).within(budget):
        return fitting
    ladder = _Ladder(tracer, other_bytes, most_norms)
    finer = ladder
    best = found = ladder.smallest()
    for _ in range(_OPENINGS):
        if not (tight := set(finer.blocks_to_open(found))):
            break
        tracer = Tracer(tracer.subject, tracer.pieces, {*tracer.opened, *tight})
        finer = _Ladder(tracer, other_bytes, most_norms)
        if (found := finer.smallest()).cost.peak_bytes < best.cost.peak_bytes - finer.negligible(best.cost.peak_bytes):
            ladder, best = finer, found
    fitting = ladder.within(budget) if best.cost.peak_bytes < budget else None
    return fitting if fitting and fitting.cost.work < best.cost.work else best


class _Ladder:
    def __init__(self, tracer: Tracer, other_bytes: int, most_norms: int) -> None:
        self._tracer, self._other_bytes = tracer, other_bytes
        self._options = Options(tracer, most_norms)
        self._unexplained = [0.0] * len(self._options.steps)
        self._tried = [Rung(Savings(), tracer.plain)]
        self._least = 0.0
        """The smallest peak that a search has found."""

    def negligible(self, peak: float) -> float:
        return _NEGLIGIBLE * (peak + self._other_bytes)

    def within(self, budget: int) -> Rung | None:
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

    def smallest(self) -> Rung:
        for attempt in range(_TRACES):
            peak = self._try(self._checked(self._least_choice), lower=attempt == 0)
            if abs(peak - self._least) <= 3 * self.negligible(peak) or self._tried[-1] is self._tried[-2]:
                break
        least = min(rung.cost.peak_bytes for rung in self._tried)
        rung = self._cheapest(int(least + self.negligible(least) / 2))
        assert rung is not None
        return rung

    def _try(self, chosen: Choice, lower: bool) -> int:
        taken = tuple(option for option, _ in chosen)
        savings = self._savings(taken)
        known = next((rung for rung in self._tried if rung.savings == savings), None)
        self._tried.append(known or Rung(savings, self._tracer.step(savings), taken))
        self._learn(chosen, self._options.peaks(self._tried[-1].cost), lower)
        return self._tried[-1].cost.peak_bytes

    def _cheapest(self, limit: int) -> Rung | None:
        fitting = [rung for rung in self._tried if rung.cost.peak_bytes <= limit]
        return self._widened(min(fitting, key=lambda rung: rung.cost.work), limit) if fitting else None

    def blocks_to_open(self, rung: Rung) -> Iterator[str]:
        """Those that make up most of the peak, and don't run in parts. Their layers may be recomputed one by one."""
        model, peak = self._tracer.subject.model, rung.cost.peak_bytes
        steps = [(each, self._options.steps[each.start]) for each in rung.taken if each.need is not None]
        tight = [(each, step.call) for each, step in steps if (each.need or 0) > _BOTTLENECK * peak]
        if not any(each.saving and part_size(each.saving.rung) for each, _ in tight):
            for _, call in tight:
                if call and call.piece and not call.piece.compiled and list(model.get_submodule(call.name).children()):
                    yield call.name

    def _checked(self, choose: Callable[[], Choice]) -> Choice:
        """The pieces that a search picks are traced, which may change its mind."""
        searches = 0
        while True:
            chosen, searches = choose(), searches + 1
            picked = [option for option, _ in chosen if option.saving and option.saving.rung != BLOCK]
            refused = {option.saving for option in picked if not self._works(option)}
            self._options.refused |= refused
            fresh = [self._options.measure(option.saving) for option in picked if option.saving not in refused]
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
        pieces, piece, steps = self._tracer.pieces, option.saving, self._options.steps
        if part_size(piece.rung) and not pieces.is_separable(piece):
            # A layer that works in place can't be chunked by itself, but may be within a larger piece.
            blocks = {index: steps[index].call for index in range(option.start, option.stop) if steps[index].cost}
            mixing = {i for i, call in blocks.items() if call and call.piece and not pieces.is_separable(call.piece)}
            self._options.mixing |= mixing
            return False
        return pieces.cost(piece) is not None and not (part_size(piece.rung) and self._cuts_a_fusion(piece))

    def _cuts_a_fusion(self, piece: Piece) -> bool:
        model = self._tracer.subject.model
        inside = {module for name in piece.names for module in model.get_submodule(name).modules()}
        fusions = [
            {model.get_submodule(name), *layers_fused_with(model, name)} for name in self._tracer.subject.compiled
        ]
        return any(len(fusion) > 1 and fusion & inside and not fusion <= inside for fusion in fusions)

    def _learn(self, chosen: Choice, peaks: list[int], lower: bool) -> None:
        for option, before in chosen:
            if option.need is not None:
                error = max(peaks[option.start : option.stop]) - before - option.need
                self._unexplained[option.start] += error if lower and option.stop == option.start + 1 else max(error, 0)

    def _savings(self, taken: tuple[Option, ...]) -> Savings:
        """A module that is called several times takes the strongest of its rungs."""
        model = self._tracer.subject.model
        pieces = sorted((each.saving for each in taken if each.saving), key=lambda piece: _STRENGTH.index(piece.rung))
        cut = [model.get_submodule(name) for piece in pieces if part_size(piece.rung) for name in piece.names]
        inside = {module for outer in cut for module in outer.modules() if module is not outer}
        pieces = [piece for piece in pieces if model.get_submodule(piece.names[0]) not in inside]
        order = {name: calls[0].first for name, calls in self._tracer.calls.items()}
        pieces.sort(key=lambda piece: order[piece.names[0]])
        blocks = {piece.names[0]: piece.rung for piece in pieces if len(piece.names) == 1}
        return Savings(blocks, runs=tuple((piece.names, piece.rung) for piece in pieces if len(piece.names) > 1))

    def _widened(self, rung: Rung, limit: int) -> Rung:
        """As many images at a time as there is room for, which takes fewer launches."""
        peaks, sizes = self._options.peaks(rung.cost), {}
        for option in rung.taken:
            if option.saving and part_size(option.saving.rung) and (cost := self._tracer.pieces.cost(option.saving)):
                one, samples = max(cost.peak_bytes - cost.backward_start, 1), option.saving.arguments.samples
                room = min(limit - max(peaks[option.start : option.stop]), _FULL_PART_BYTES - one)
                count = -(-samples // min(1 + max(int(room / one), 0), (samples + 1) // 2))
                sizes[option.saving.names] = f"{PARTS}{-(-samples // count)}"
        blocks = {name: sizes.get((name,), own) for name, own in rung.savings.blocks.items()}
        savings = Savings(
            blocks,
            runs=tuple((names, sizes.get(names, own) if own != BLOCK else own) for names, own in rung.savings.runs),
        )
        if savings == rung.savings:
            return rung
        wider = Rung(savings, self._tracer.step(savings), rung.taken)
        return wider if wider.cost.peak_bytes <= limit else rung
