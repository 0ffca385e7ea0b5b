"""One clock for all contestants: `stopwatch RECORD MEMORY_BYTES SCRIPT_OR_MODULE ARGS...` notes each optimizer step."""

import json
import runpy
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil


class _AfterTorch:
    """The contestant imports torch itself, since when and how it does so is part of its start."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then

    def find_spec(self, name: str, path: Sequence[str] | None, _: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_tell(module: ModuleType) -> None:
                load(module)
                self._then()

            spec.loader.exec_module = load_and_tell
        return spec


class Stopwatch:
    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._optimizer: object = None
        self._stamps: list[float] = []
        self._events: list[Any] = []
        self._first_cpu_seconds = 0.0

    def attach(self) -> None:
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook

        register_optimizer_step_post_hook(self._note)
        if self._memory_bytes and torch.cuda.is_available():
            torch.cuda.set_per_process_memory_fraction(self._memory_bytes / torch.cuda.mem_get_info()[1])

    def record(self) -> dict[str, Any]:
        stamps, peak = self._stamps, None
        if self._events:
            import torch

            torch.cuda.synchronize()
            stamps = [stamps[0] + self._events[0].elapsed_time(event) / 1000 for event in self._events]
            peak = torch.cuda.max_memory_allocated()
        return {"steps": stamps, "device_bytes": peak, "first_cpu_seconds": self._first_cpu_seconds}

    def _note(self, optimizer: Any, *_: object) -> None:
        import torch

        parameter = optimizer.param_groups[0]["params"][0]
        if type(parameter) is not torch.nn.Parameter or parameter.is_meta:  # A planner's rehearsal.
            return
        if optimizer is not self._optimizer:  # Any before the last was only tried out.
            self._optimizer, self._stamps, self._events = optimizer, [], []
        if parameter.is_cuda:  # An event is timed on the device, and holds nothing up.
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
            if len(self._events) == 1:
                self._events[0].synchronize()
        self._stamps.append(time.time())
        if len(self._stamps) == 1:
            self._first_cpu_seconds = _cpu_seconds()


def _cpu_seconds() -> float:
    """Of this process and its children, whether they still run or have ended."""
    process, seconds = psutil.Process(), 0.0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):
            seconds += sum(each.cpu_times()[:4])
    return seconds


def main(record: str, memory_bytes: str, program: str, *arguments: str) -> None:
    stopwatch = Stopwatch(int(memory_bytes))
    sys.meta_path.insert(0, _AfterTorch(stopwatch.attach))
    sys.argv = [program, *arguments]
    try:
        if program.endswith(".py"):
            runpy.run_path(program, run_name="__main__")
        else:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
    finally:
        Path(record).write_text(json.dumps(stopwatch.record()))


if __name__ == "__main__":
    main(*sys.argv[1:])
