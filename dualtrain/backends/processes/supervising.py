"""Watching over the processes of replicas, whoever has started them."""

import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import psutil

Process = TypeVar("Process", bound=psutil.Process | subprocess.Popen)
_POLL_SECONDS = 0.1


def supervise(
    running: Callable[[], set[Process]], ended: Callable[[], bool], failed: Callable[[], bool], stop: threading.Event
) -> set[Process]:
    """Pass a request to stop on, and see that no process outlives a failed one. They would wait for it for ever.

    Returns those that it had to kill.
    """
    asked: set[Process] = set()
    killed: set[Process] = set()
    try:
        while not failed() and not ended():
            # Once each, since a process that is ending no longer handles the signal.
            for process in running() - asked if stop.is_set() else ():
                asked.add(process)
                with suppress(psutil.Error):
                    process.terminate()
            time.sleep(_POLL_SECONDS)
    finally:
        while not ended():
            for process in running():
                killed.add(process)
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(_POLL_SECONDS)
    return killed
