"""`hardware.profile`: a trace of a few steps, and where their time went."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from dualtrain.console import warn
from dualtrain.system.outputs import replacing, write_json
from dualtrain.training.profile_times import step_times

_SKIPPED_STEPS, _TRACED_STEPS = 2, 3


@contextmanager
def profiled(folder: Path, say: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Yields what to call after each step."""
    written = False

    def finish(trace: profiler.profile) -> None:
        nonlocal written
        if trace.step_num < _SKIPPED_STEPS + _TRACED_STEPS:
            return
        with replacing(folder / "trace.json") as partial:
            trace.export_chrome_trace(str(partial))
        times = step_times(trace.events(), _TRACED_STEPS)
        seconds = times["seconds_per_step"]
        write_json(folder / "profile.json", {"version": 2, "steps": _TRACED_STEPS, **times})
        parts = ", ".join(f"{kind} {1000 * time:.1f}" for kind, time in seconds.items() if kind != "all")
        idle = "" if times["idle_share"] is None else f" The GPU idles for {times['idle_share']:.0%} of it."
        say(f"A step takes {1000 * seconds['all']:.1f} ms: {parts}.{idle} The trace is {folder / 'trace.json'}.")
        written = True

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it reports the lack of a GPU as an error.
    schedule = profiler.schedule(wait=_SKIPPED_STEPS - 1, warmup=1, active=_TRACED_STEPS, repeat=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profiler.profile(schedule=schedule, on_trace_ready=finish) as trace:
            yield trace.step
    if not written:
        warn(f"hardware.profile needs {_SKIPPED_STEPS + _TRACED_STEPS} steps, so no trace was written.")
