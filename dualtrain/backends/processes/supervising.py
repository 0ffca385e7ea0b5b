"""Watching over the processes of replicas, whoever has started them."""

import signal
import threading
import time
from collections.abc import Callable

_POLL_SECONDS = 0.1


def supervise(
    ended: Callable[[], bool], failed: Callable[[], bool], send: Callable[[signal.Signals], None], stop: threading.Event
) -> None:
    """Pass a request to stop on, and see that no process outlives a failed one. They would wait for it for ever."""
    try:
        while not failed() and not ended():
            if stop.is_set():
                send(signal.SIGTERM)
            time.sleep(_POLL_SECONDS)
    finally:
        while not ended():
            send(signal.SIGKILL)
            time.sleep(_POLL_SECONDS)
