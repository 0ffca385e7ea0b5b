"""Where the time of traced steps went: by kind of work, by kernel, and to an idle GPU."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from dualtrain.training.prefetcher import WAITING

_STEP, _COMPILED_CALL = "ProfilerStep", "## Call CompiledFxGraph"
_COMPILED, _OTHER = "compiled kernels", "other operators"
_CONVOLUTION = "^aten::convolution|dualtrain.+convolve"
_OPERATOR = f"^(aten|c10d)::|{_CONVOLUTION}"
_OPERATOR_KINDS = {
    _COMPILED: _COMPILED_CALL,
    "convolutions": "conv",
    "matrix products": "::(b|add|badd)?mm$|linear|attention",
    "normalisation": "(batch|layer|group)_norm",
    "optimizer": "_fused_|_foreach_",
    "exchange between replicas": "c10d|nccl|gloo",
    "copies": "copy_",
}
# The first that matches counts, since Triton's kernels are named for all the operators that they fuse.
_KERNEL_KINDS = {
    _COMPILED: "^triton_",
    "exchange between replicas": "nccl",
    "normalisation": r"(batch|layer|group)_?norm|\bbn_|RowwiseMoments|GammaBeta",
    "convolutions": "conv(?!ert)|cudnn|fprop|[dw]grad",
    "matrix products": "gem[mv]|nvjet|cutlass|flash|fmha",
    "optimizer": "multi_tensor_apply",
    "copies": "copy|^Mem(cpy|set)",
}
_TRANSFER = "^Memcpy (HtoD|DtoH)"


def step_times(events: Sequence[FunctionEvent], steps: int) -> dict[str, Any]:
    """Work counts with its time on the GPU if there is one. Otherwise the host's operators stand for kernels."""
    host = [event for event in events if event.device_type == DeviceType.CPU]
    marks = [event for event in host if event.key.startswith(_STEP)]
    # The ranges that the host marks are mirrored on the device, where they span other events.
    kernels = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
    if kernels:
        launches, spent = [(event.name, event.time_range.elapsed_us()) for event in kernels], _on_gpu(host, kernels)
    else:
        launches, spent = _on_host(host)
    whole = sum(mark.cpu_time_total for mark in marks)
    spent[WAITING] = sum(event.self_cpu_time_total for event in host if event.key == WAITING)
    spent["the host's own work"] = max(0, whole - spent.total())
    return {
        "seconds_per_step": {kind: time / 1e6 / steps for kind, time in [("all", whole), *spent.most_common()]},
        "idle_share": _idle_share(marks, kernels) if kernels else None,
        "kernels": _by_name(launches, steps),
    }


def _on_host(host: list[FunctionEvent]) -> tuple[list[tuple[str, float]], Counter[str]]:
    operators = [event for event in host if re.search(f"{_OPERATOR}|^{_COMPILED_CALL}", event.key)]
    spent: Counter[str] = Counter()
    for event in operators:
        spent[_operator_kind(event)] += event.self_cpu_time_total
    return [
        (_COMPILED if _COMPILED_CALL in each.key else each.key, each.self_cpu_time_total) for each in operators
    ], spent


def _on_gpu(host: list[FunctionEvent], kernels: list[FunctionEvent]) -> Counter[str]:
    """A kernel counts for the operator that launched it. Triton's and a replayed graph's have none, only a name."""
    spent: Counter[str] = Counter()
    unclaimed: Counter[str] = Counter()
    for event in kernels:
        unclaimed[event.name] += event.time_range.elapsed_us()
    for event in host:
        for kernel in event.kernels if re.search(_OPERATOR, event.key) else ():
            claimed = min(kernel.duration, unclaimed[kernel.name])
            spent[_operator_kind(event)] += claimed
            unclaimed[kernel.name] -= claimed
    for name, time in unclaimed.items():
        spent[_first_match(_KERNEL_KINDS, name)] += time
    return +spent


def _operator_kind(event: FunctionEvent) -> str:
    """The products and copies that a convolution is made of count as convolution."""
    outer: FunctionEvent | None = event
    while outer is not None:
        if re.search(_CONVOLUTION, outer.key):
            return "convolutions"
        outer = outer.cpu_parent
    return _first_match(_OPERATOR_KINDS, event.key)


def _first_match(kinds: dict[str, str], name: str) -> str:
    return next((kind for kind, pattern in kinds.items() if re.search(pattern, name)), _OTHER)


def _idle_share(marks: list[FunctionEvent], kernels: list[FunctionEvent]) -> float:
    """Of the steps' span, in which no stream runs a kernel. Uploads and downloads run beside the kernels."""
    start, end = min(mark.time_range.start for mark in marks), max(mark.time_range.end for mark in marks)
    ranges = [(each.time_range.start, each.time_range.end) for each in kernels if not re.search(_TRANSFER, each.name)]
    busy, reached = 0.0, start
    for begins, ends in sorted(ranges):
        busy += max(0, min(ends, end) - max(begins, reached))
        reached = max(reached, ends)
    return 1 - busy / (end - start)


def _by_name(launches: list[tuple[str, float]], steps: int) -> list[dict[str, Any]]:
    counts, times = Counter(name for name, _ in launches), dict.fromkeys((name for name, _ in launches), 0.0)
    for name, time in launches:
        times[name] += time
    return [
        {"name": name, "launches_per_step": counts[name] / steps, "seconds_per_step": time / 1e6 / steps}
        for name, time in sorted(times.items(), key=lambda item: -item[1])
    ]
