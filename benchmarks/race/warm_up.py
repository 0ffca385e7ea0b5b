"""Filling the cache of compiled code before the clock runs: all contestants side by side, on all cores."""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.race.contestants import Contestant
from benchmarks.race.heat import Heat, timed
from benchmarks.race.processes import Failed, OutOfTime, run
from benchmarks.race.workloads import draw_images

# A trial would time its ways on a device that others are using, and its verdict would be kept.
_UNTRIED = ("hardware.trial=false", "hardware.compile=true")


def warm_up(heat: Heat, contestants: dict[str, Contestant], cores: set[int], deadline: float) -> None:
    """Of those that compile the same code, the first stands for all. What is left undone falls to their turns."""
    firsts: dict[str, str] = {}
    for name, contestant in contestants.items():
        if contestant.code is not None:
            firsts.setdefault(contestant.code, name)
    if not firsts:
        return
    with tempfile.TemporaryDirectory() as data, ThreadPoolExecutor(len(firsts)) as pool:
        heat = replace(heat, overrides=(*heat.overrides, *_UNTRIED))
        if not heat.workload.is_job:
            heat = replace(heat, workload=replace(heat.workload, steps=2), data=data)
            draw_images(heat.workload, Path(data))
        outcomes = pool.map(partial(_compile, heat, cores, deadline), [contestants[name] for name in firsts.values()])
        for name, outcome in zip(firsts.values(), outcomes, strict=True):
            print(f"Warming up {name}: {outcome}", file=sys.stderr, flush=True)


def _compile(heat: Heat, cores: set[int], deadline: float, contestant: Contestant) -> str:
    os.sched_setaffinity(0, cores)  # Of this thread alone, and of the processes that it starts.
    started = time.time()
    with tempfile.TemporaryDirectory() as out:
        heat = replace(heat, out=out)
        *preparing, training = contestant.commands(heat)
        try:
            for command in (*preparing, timed(heat, training)):
                run(command, Path(out, "log.txt"), heat.cache, deadline)
        except OutOfTime:
            return f"cut short after {time.time() - started:.0f} s"
        except Failed as error:
            return f"failed: {error}"
    return f"{time.time() - started:.0f} s"
