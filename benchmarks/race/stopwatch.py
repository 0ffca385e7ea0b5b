"""One clock for all contestants: `stopwatch RECORD MEMORY_BYTES SCRIPT_OR_MODULE ARGS...` notes each optimizer step."""

import json
import runpy
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def main(record: str, memory_bytes: str, program: str, *arguments: str) -> None:
    stamps: list[float] = []
    events: list[torch.cuda.Event] = []
    timed: torch.optim.Optimizer | None = None

    def note(optimizer: torch.optim.Optimizer, *_: object) -> None:
        nonlocal timed
        parameter = optimizer.param_groups[0]["params"][0]
        if type(parameter) is not torch.nn.Parameter or parameter.is_meta:  # A planner's rehearsal.
            return
        if optimizer is not timed:  # Any before the last was only tried out.
            timed = optimizer
            stamps.clear()
            events.clear()
        if parameter.is_cuda:  # An event is timed on the device, and holds nothing up.
            events.append(torch.cuda.Event(enable_timing=True))
            events[-1].record()
            if len(events) == 1:
                events[0].synchronize()
        stamps.append(time.time())

    register_optimizer_step_post_hook(note)
    if int(memory_bytes) and torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(int(memory_bytes) / torch.cuda.mem_get_info()[1])
    sys.argv = [program, *arguments]
    try:
        if program.endswith(".py"):
            runpy.run_path(program, run_name="__main__")
        else:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
    finally:
        if events:
            torch.cuda.synchronize()
            stamps = [stamps[0] + events[0].elapsed_time(event) / 1000 for event in events]
        peak = torch.cuda.max_memory_allocated() if events else None
        Path(record).write_text(json.dumps({"steps": stamps, "device_bytes": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
