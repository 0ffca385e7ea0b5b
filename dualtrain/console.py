"""Messages for people. They go to standard error, which leaves standard output to results."""

import os
import sys


def speaks_for_all() -> bool:
    """Under a launcher every rank prepares the same work, and the first says what it finds."""
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"Warning: {message}")
