"""Work in a process of its own, so that a crash or a hang costs nothing but its time."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dualtrain.backends.processes.launcher import child_variables, start_child
from dualtrain.backends.processes.mailbox import fetch, post, raise_first_failure
from dualtrain.backends.protocol import Backend, Launcher, Result
from dualtrain.errors import RunError

_POLL_SECONDS = 2
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")


def run_isolated(
    launcher: Launcher,
    work: Callable[[Backend], Result],
    seconds: float,
    meanwhile: Callable[[], None] = lambda: None,
    variables: dict[str, str] | None = None,
) -> Result:
    """Run the work in a process of its own, and return its result.

    Raises the work's own UserError or RunError, or else a RunError that says how it ended.

    `meanwhile` is called every few seconds, and may raise to end the work.
    """
    variables = {name: value for name, value in child_variables().items() if name not in _OF_A_RANK} | (variables or {})
    with tempfile.TemporaryDirectory(prefix="dualtrain-") as name:
        mailbox, deadline = Path(name), time.monotonic() + seconds
        post(mailbox, "work", (launcher, work))
        with (mailbox / "output").open("w") as output:
            child = start_child(mailbox, 0, variables, stdout=output, stderr=output)
        try:
            while child.poll() is None and not (mailbox / "result-0").exists():
                if time.monotonic() > deadline:
                    raise RunError(f"it gave no result within {seconds:g} s")
                meanwhile()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # With the compiler's workers.
            child.wait()
        if (mailbox / "result-0").exists():
            return fetch(mailbox / "result-0")
        raise_first_failure(mailbox)
        end = signal.Signals(-child.returncode).name if child.returncode < 0 else f"status {child.returncode}"
        last_words = (mailbox / "output").read_text(errors="replace").strip().splitlines()[-1:]
        raise RunError(": ".join([f"it crashed with {end}", *last_words]))
