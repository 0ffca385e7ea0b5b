"""A function that is traced once, and whose graph is then launched with no Python in between.

Tracing a large model takes the host several times as long as the chip takes to run it.
"""

import gc
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import TensorWeakRef

from dualtrain.console import warn, warn_of_change

_C = torch_xla._XLAC
_CALLS = (
    "_check_tensor_need_materialization _clear_pending_irs _get_base_seed_as_tensor _get_graph_hash _get_seed_info_id "
    "_get_tensors_handle _get_tensors_xla_device_data_node _run_cached_graph _set_buffer_donation _xla_get_tensor_id "
    "_xla_set_enable_alias_with_buffer_donor_config _xla_sync_multi _xla_warm_up_cache"
)
LONGEST_UNCHECKED = 256
"""Calls between two fresh traces. Until it is reached, that number doubles from 1."""
_MOST_DRAWS = 100_000
_COMPILER = threading.Lock()
"""Donation is a switch of the whole process, and replicas may be its threads."""


def _can_replay() -> bool:
    if all(hasattr(_C, name) for name in _CALLS.split()):
        return True
    warn_of_change("torch_xla", "every step is traced anew, which is slower")
    return False


@dataclass(frozen=True)
class _Graph:
    key: Any
    slots: list[int | None]
    """For each of its inputs, the place among the state and the arguments."""
    constants: dict[int, Tensor]
    seeds: dict[int, int]
    """By input: how many random operations precede that seed."""
    written: list[int | None]
    """For each of its outputs, the place among the state, or None for the result."""

    def equals(self, other: "_Graph") -> bool:
        """torch_xla hands a Python number to the graph as an input, so another value leaves the key as it is."""
        if (self.key, self.slots, self.seeds, self.written) != (other.key, other.slots, other.seeds, other.written):
            return False
        ours, theirs = (list(each.constants.values()) for each in (self, other))
        pairs = zip(ours, theirs, _C._get_tensors_handle(ours), _C._get_tensors_handle(theirs), strict=True)
        return all(one == two or _same_bytes(old.cpu(), new.cpu()) for old, new, one, two in pairs)


class Replay:
    """`function` may change the tensors of `state` in place, and returns one new tensor.

    Its arguments have at least one axis, since torch_xla takes a scalar for an equal constant.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        state: Sequence[Tensor],
        title: str,
        end_step: Callable[[], None],
        speaks: bool,
    ) -> None:
        self._function, self._state = function, list({id(tensor): tensor for tensor in state}.values())
        self._title, self._end_step, self._speaks = title, end_step, speaks
        self._device = str(torch_xla.device())
        self._graph: _Graph | None = None
        self._shapes: list[Any] = []
        self._others: dict[str, tuple[_Graph | None, int, int]] = {}
        """For the other shapes that it was called with, such as a bag's few lengths: the graph and its counts."""
        self._fallbacks: list[str] = []
        self._calls = self._checked_at = self._unrecorded = 0
        self.is_lazy = not _can_replay()

    def __call__(self, *arguments: Tensor) -> Tensor:
        if self.is_lazy:
            return self._finished(self._function(*arguments))
        if (shapes := [(tensor.shape, tensor.dtype) for tensor in arguments]) != self._shapes:
            self._others[repr(self._shapes)] = self._graph, self._calls, self._checked_at
            self._graph, self._calls, self._checked_at = self._others.pop(repr(shapes), (None, 0, 0))
            self._shapes = shapes  # The graph itself would check only their bytes.
        self._calls += 1
        seed, sources = xm.get_rng_state(self._device), [*self._state, *arguments]
        # Launching would wait for the graph before this one too, but with the GIL held.
        _C._xla_sync_multi(list(arguments), [], wait=True)
        is_due = self._calls - self._checked_at >= min(self._checked_at, LONGEST_UNCHECKED)
        if (self._graph is None or is_due) and (result := self._trace(sources, seed)) is not None:
            return self._finished(result)
        return self._launch(sources, seed)

    def _finished(self, result: Tensor) -> Tensor:
        self._end_step()
        return result

    def _trace(self, sources: list[Tensor], seed: int) -> Tensor | None:
        """None if the graph can be launched in its place. Otherwise the traced work is pending, with this result."""
        self._end_step()
        places = self._own_buffers(sources)
        xm.set_rng_state(seed, self._device)
        before = _fallback_counts()
        with _Results() as results:
            result = self._function(*sources[len(self._state) :])
        self._fallbacks = sorted(_fallback_counts() - before)
        changed = [place for place, pending in enumerate(_C._check_tensor_need_materialization(self._state)) if pending]
        outputs = sorted(
            [(None, result), *((place, self._state[place]) for place in changed)],
            key=lambda each: _C._xla_get_tensor_id(each[1]),
        )
        tensors = [tensor for _, tensor in outputs]
        if results.wait_beside(tensors):
            self._unrecorded += 1  # A cache that the first call fills is no reason to give up.
            if self._unrecorded > 1:
                self._give_up("keeps tensors of its own between calls")
            self._graph = None
            return result
        ids, inputs = _C._get_tensors_xla_device_data_node(tensors)
        slots = [places.get(handle) for handle in _C._get_tensors_handle(inputs)]
        seeded = {at: inputs[at].item() % 2**64 for at, number in enumerate(ids) if number == _C._get_seed_info_id()}
        if (seeds := _draws_before(seeded, seed)) is None:
            self._give_up("sets a seed of its own")
            return result
        constants = {at: inputs[at] for at, slot in enumerate(slots) if slot is None and at not in seeds}
        with _donating([tensor for tensor, slot in zip(inputs, slots, strict=True) if slot in set(changed)]):
            graph = _Graph(_C._get_graph_hash(tensors), slots, constants, seeds, [place for place, _ in outputs])
            if self._graph is None:
                _C._xla_warm_up_cache(tensors, [])
        if self._graph is not None and not self._graph.equals(graph):
            stale = self._calls - self._checked_at - 1
            earlier = f". Up to {stale} calls before this had its old value" if stale else ""
            self._give_up("reads a Python value that has changed", earlier)
            return result
        self._graph, self._checked_at = graph, self._calls
        _C._clear_pending_irs(self._device)  # Or the next sync would run the traced work as well.
        for tensor, slot in zip(inputs, slots, strict=True):
            if slot is not None and slot in changed:
                self._state[slot].data = tensor
        return None

    def _launch(self, sources: list[Tensor], seed: int) -> Tensor:
        graph = self._graph
        assert graph is not None
        inputs = [graph.constants.get(at) if slot is None else sources[slot] for at, slot in enumerate(graph.slots)]
        chain = _seed_chain(seed, max(graph.seeds.values(), default=0))
        for at, draws in graph.seeds.items():
            xm.set_rng_state(chain[draws], self._device)
            inputs[at] = _C._get_base_seed_as_tensor(self._device)
        values = _C._run_cached_graph(graph.key, inputs)
        for place, value in zip(graph.written, values, strict=True):
            if place is not None:
                self._state[place].data = value
        return values[graph.written.index(None)]

    def _own_buffers(self, sources: list[Tensor]) -> dict[int, int]:
        """Each buffer's place. A clone shares its original's buffer, and a scalar those of equal constants or none."""
        if self._graph is None:
            pending = _C._check_tensor_need_materialization(self._state)
            handles = iter(
                _C._get_tensors_handle([each for each, waits in zip(self._state, pending, strict=True) if not waits])
            )
            seen, shared = set(), []
            for tensor, waits in zip(self._state, pending, strict=True):
                handle = None if waits else next(handles)
                shared += [tensor] * (waits or handle in seen or not tensor.dim())
                seen.add(handle)
            with torch.no_grad():
                nothing = torch.zeros(2, dtype=torch.bool).to(self._device)[0]
                for tensor in shared:
                    tensor.copy_(torch.where(nothing, torch.zeros_like(tensor), tensor))
            del nothing
            self._end_step()
        _C._xla_sync_multi(sources, [], wait=True)  # A buffer that is still being computed has another handle.
        return {handle: place for place, handle in enumerate(_C._get_tensors_handle(sources))}

    def _give_up(self, reason: str, earlier: str = "") -> None:
        self.is_lazy, self._graph = True, None
        if self._fallbacks:  # Their results enter the graph as constants, which is what the checks have noticed.
            reason = f"uses {', '.join(self._fallbacks)}, which XLA runs on the CPU"
        if self._speaks:
            warn(
                f"The code of {self._title} {reason}{earlier}. From now on it is traced at each call, which is slower."
            )


def _fallback_counts() -> Counter[str]:
    """How often each operator without a lowering has run on the CPU. Reading a number is counted too, and is none."""
    names = [name for name in metrics.counter_names() if name.startswith("aten::")]
    return Counter({name: metrics.counter_value(name) for name in names if name != "aten::_local_scalar_dense"})


class _Results(TorchFunctionMode):
    """Remembers the tensors that this thread's operations return, without keeping them alive."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: list[TensorWeakRef] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        changed = args[0] if function is Tensor.__setitem__ else result
        parts = changed if isinstance(changed, tuple | list) else [changed]
        self._seen += [TensorWeakRef(part) for part in parts if isinstance(part, Tensor) and part.device.type == "xla"]
        return result

    def wait_beside(self, outputs: list[Tensor]) -> bool:
        """Whether traced work waits in other tensors too, as when a module assigns one to itself."""
        known = {id(each) for output in outputs for each in (output, output._base)}

        def found() -> bool:
            alive = [tensor for each in self._seen if (tensor := each()) is not None and id(tensor) not in known]
            return any(_C._check_tensor_need_materialization(alive))

        if not found():
            return False
        # They may be garbage. `collect` does nothing while another thread collects, which may have begun too early.
        enough = gc.get_stats()[-1]["collections"] + 2
        while found() and gc.get_stats()[-1]["collections"] < enough:
            gc.collect()
        return found()


@contextmanager
def _donating(buffers: list[Tensor]) -> Iterator[None]:
    """Or the old and the new state would be held side by side. It is part of a graph's key."""
    with _COMPILER:
        for tensor in buffers:
            _C._set_buffer_donation(tensor, True)
        _C._xla_set_enable_alias_with_buffer_donor_config(True)
        try:
            yield
        finally:
            _C._xla_set_enable_alias_with_buffer_donor_config(False)
            for tensor in buffers:
                _C._set_buffer_donation(tensor, False)


def _seed_chain(seed: int, draws: int) -> list[int]:
    """The state of torch_xla's generator after 0, 1, 2... random operations."""
    chain = [seed]
    for _ in range(draws):
        chain.append((214013 * chain[-1] + 2531011) % 2**64)
    return chain


def _draws_before(seeds: dict[int, int], first: int) -> dict[int, int] | None:
    for length in (1000, _MOST_DRAWS):
        places = {seed: draws for draws, seed in enumerate(_seed_chain(first, length))}
        if places.keys() >= set(seeds.values()):
            return {at: places[seed] for at, seed in seeds.items()}
    return None


def _same_bytes(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.equal(one.flatten().view(torch.uint8), other.flatten().view(torch.uint8))
