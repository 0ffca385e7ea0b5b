"""Messages for people. They go to standard error, which leaves standard output to results."""

import os
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from dualtrain.errors import readable_length


def speaks_for_all() -> bool:
    """Under a launcher every rank prepares the same work, and the first says what it finds."""
    return os.environ.get("RANK", "0") == "0"


_COMMAND = threading.Event()


def mark_as_the_command() -> None:
    _COMMAND.set()


def is_the_command() -> bool:
    """Whether this process is `dualtrain` itself, and not a program that has imported it."""
    return _COMMAND.is_set()


def say(message: str) -> None:
    with suppress(OSError):  # A run whose terminal has closed must still get as far as its checkpoint.
        print(f"{readable_length(message)}\n", end="", file=sys.stderr, flush=True)  # One write, for threads.


def warn(message: str) -> None:
    say(f"Warning: {message}")


def tell(warnings: Iterable[str], notes: Iterable[str] = ()) -> None:
    """Each once, from the first rank."""
    if speaks_for_all():
        for message in dict.fromkeys(notes):
            say(message)
        for message in dict.fromkeys(warnings):
            warn(message)


@cache
def warn_of_change(library: str, cost: str) -> None:
    """Warn once that a library's private interface has changed. That may cost memory or speed, but never the run."""
    warn(f"This version of {library} differs from those that dualtrain knows, so {cost}.")
