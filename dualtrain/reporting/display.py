"""Where runs stand: a bar for each on a terminal, an occasional line anywhere else."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from dualtrain.console import say
from dualtrain.system.cgroups import LANES
from dualtrain.units import format_bytes

_LINE_SECONDS = 30
_FIRST_LINES = 2
"""The speed is known only after these."""
_REFRESH_SECONDS = 0.5
_STATUS = "\x05dualtrain: status "
"""Begins a line in which a lane's `Display` reports to the `Board`."""


def _bars() -> tuple[Progress, bool]:
    """With whether they can be shown."""
    console = Console(stderr=True)
    columns = BarColumn(12), TextColumn("{task.description}", markup=False)
    bars = Progress(*columns, console=console, refresh_per_second=1 / _REFRESH_SECONDS)
    return bars, console.is_terminal or console.is_jupyter


class Display:
    """One run's progress."""

    def __init__(self, total_steps: int, visible: bool) -> None:
        self._total_steps, self._visible = total_steps, visible
        self._bar, can_show = _bars()
        self._in_lane = LANES in os.environ
        self._live = visible and can_show and not self._in_lane
        self._task = self._bar.add_task("starting", total=total_steps)
        self._next_line, self._lines = 0.0, 0

    @contextmanager
    def shown(self) -> Iterator[None]:
        if not self._live:
            yield
            return
        with self._bar:
            yield

    def update(self, step: int, facts: list[str], memory_bytes: int | None = None) -> None:
        parts = [f"step {step}/{self._total_steps}", *facts]
        if memory_bytes:
            parts.append(format_bytes(memory_bytes))
        if self._live:
            self._bar.update(self._task, completed=step, description=", ".join(parts))
        elif self._in_lane:
            if time.monotonic() >= self._next_line:
                self._next_line = time.monotonic() + _REFRESH_SECONDS
                self.say(_STATUS + json.dumps([step, self._total_steps, ", ".join(parts)]))
        elif time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS * (self._lines >= _FIRST_LINES)
            self._lines += 1
            self.say(", ".join(parts))

    def say(self, message: str) -> None:
        if self._visible:
            say(message)


class Board:
    """The progress of all runs that train side by side. Each lane's thread hands it that lane's output."""

    def __init__(self, runs: int) -> None:
        self._runs, self._finished, self._next_line = runs, count(1), 0.0
        self._bars, self._live = _bars()
        self._whole = self._bars.add_task(f"0 of {runs} runs finished", total=runs)

    def shown(self) -> AbstractContextManager[object]:
        return self._bars if self._live else nullcontext()

    @contextmanager
    def showing(self, title: str) -> Iterator[Callable[[str], None]]:
        """Give a run a bar, and yield the function that takes its lines."""
        task = self._bars.add_task(f"{title}: starting", total=None)
        try:
            yield partial(self._hear, title, task)
        finally:
            self._bars.remove_task(task)

    def count_finished(self) -> None:
        done = next(self._finished)
        self._bars.update(self._whole, completed=done, description=f"{done} of {self._runs} runs finished")

    def _hear(self, title: str, task: TaskID, line: str) -> None:
        text, _, status = line.partition(_STATUS)
        if text:
            say(f"{title}: {text}")
        if not status:
            return
        step, total_steps, facts = json.JSONDecoder().raw_decode(status)[0]
        self._bars.update(task, completed=step, total=total_steps, description=f"{title}: {facts}")
        if not self._live and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS
            say("\n  ".join(each.description for each in self._bars.tasks))
