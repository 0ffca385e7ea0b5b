"""`hardware.profile`: a trace of a few steps, and where their time went."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from dualtrain.atomic import write_json
from dualtrain.reporting.console import warn
from dualtrain.training.feed import WAITING

_SKIPPED_STEPS, _TRACED_STEPS = 2, 3
_KINDS = {
    "convolutions": "conv",
    "matrix products": "::(b|add|badd)?mm$|linear|attention",
    "normalisation": "(batch|layer|group)_norm",
    "optimizer": "_fused_|_foreach_",
    "exchange between replicas": "c10d|nccl|gloo",
    "copies": "copy_",
}
_CONVOLUTION = "^aten::convolution|dualtrain.+convolve"
_OTHER = "other operators"


@contextmanager
def profiled(folder: Path, say: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Yields what to call after each step."""
    written = False

    def finish(trace: profiler.profile) -> None:
        nonlocal written
        if trace.step_num < _SKIPPED_STEPS + _TRACED_STEPS:
            return
        trace.export_chrome_trace(str(folder / "trace.json"))
        seconds = _seconds_per_step(trace)
        write_json(folder / "profile.json", {"version": 1, "steps": _TRACED_STEPS, "seconds_per_step": seconds})
        parts = ", ".join(f"{kind} {1000 * time:.1f}" for kind, time in seconds.items() if kind != "all")
        say(f"A step takes {1000 * seconds['all']:.1f} ms: {parts}. The trace is {folder / 'trace.json'}.")
        written = True

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it reports the lack of a GPU as an error.
    schedule = profiler.schedule(wait=_SKIPPED_STEPS - 1, warmup=1, active=_TRACED_STEPS, repeat=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profiler.profile(schedule=schedule, on_trace_ready=finish) as trace:
            yield trace.step
    if not written:
        warn(f"hardware.profile needs {_SKIPPED_STEPS + _TRACED_STEPS} steps, so no trace was written.")


def _seconds_per_step(trace: profiler.profile) -> dict[str, float]:
    """Operators count with their time on the GPU if there is one, and otherwise with their own on the host."""
    events = [event for event in trace.events() if event.device_type == DeviceType.CPU]
    on_device = any(event.self_device_time_total for event in events)
    spent: Counter[str] = Counter()
    for event in events:
        if event.key.startswith("ProfilerStep"):
            spent["all"] += event.cpu_time_total
        elif event.key == WAITING:
            spent[WAITING] += event.self_cpu_time_total
        elif re.search(f"^(aten|c10d)::|{_CONVOLUTION}", event.key):
            spent[_kind(event)] += event.self_device_time_total if on_device else event.self_cpu_time_total
    spent["the host's own work"] = max(0, 2 * spent["all"] - spent.total())
    return {kind: microseconds / 1e6 / _TRACED_STEPS for kind, microseconds in spent.most_common()}


def _kind(event: FunctionEvent) -> str:
    """The products and copies that a convolution is made of count as convolution."""
    outer: FunctionEvent | None = event
    while outer is not None:
        if re.search(_CONVOLUTION, outer.key):
            return "convolutions"
        outer = outer.cpu_parent
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, event.key)), _OTHER)
