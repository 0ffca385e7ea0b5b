"""Where a run stands: a bar on a terminal, an occasional line anywhere else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from dualtrain.console import say
from dualtrain.units import format_bytes

_LINE_SECONDS = 30
_FIRST_LINES = 2
"""The speed is known only after these."""


class Display:
    def __init__(self, total_steps: int, visible: bool) -> None:
        self._total_steps, self._visible = total_steps, visible
        console = Console(stderr=True)
        self._live = visible and (console.is_terminal or console.is_jupyter)
        self._bar = Progress(
            BarColumn(12),
            TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=2,
        )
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
        elif time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS * (self._lines >= _FIRST_LINES)
            self._lines += 1
            self.say(", ".join(parts))

    def say(self, message: str) -> None:
        if self._visible:
            say(message)
