"""Signals as a request to stop, and a launcher's death as the end of its replicas."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from dualtrain.system.notebooks import in_notebook

SUPERVISED = "DUALTRAIN_SUPERVISED"
"""Set in the processes that dualtrain starts."""
_ECHO_SECONDS = 3.0  # Launchers forward what they receive, so one Ctrl-C may arrive twice.
_POLL_SECONDS = 0.2
_LISTENING: list[threading.Event] = []
"""The event of the outermost `stop_requests`. Like a signal's handler, it is one for the process."""
_INTERRUPTED = threading.Event()
"""Set when `stop_requests` takes a Ctrl-C or a notebook's stop button for a request."""


def stop_signals() -> list[signal.Signals]:
    """Ctrl-C, `kill`, a scheduler's warning and a closed terminal, though not the last under nohup."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, *hang_up]


@contextmanager
def stop_requests(quiet: bool = False) -> Iterator[threading.Event]:
    """An event that the signals set. A later Ctrl-C raises KeyboardInterrupt, for a run that hangs.

    Within another such context it is the same event, so that no request is lost between two runs.
    """
    requested = threading.Event()
    if _LISTENING or threading.current_thread() is not threading.main_thread():
        yield _LISTENING[0] if _LISTENING else requested
        return
    first: float | None = None

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal first
        if number == signal.SIGINT:
            _INTERRUPTED.set()
        if first is None:
            first = time.monotonic()
            requested.set()
            if not quiet and os.environ.get("LOCAL_RANK", "0") == "0":
                _tell("Asked to stop. Ctrl-C again in a few seconds quits without saving.")
        elif number == signal.SIGINT and time.monotonic() - first > _ECHO_SECONDS:
            raise KeyboardInterrupt

    previous = {number: signal.signal(number, handle) for number in stop_signals()}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, previous)  # A supervisor starts its children with them held.
    _LISTENING.append(requested)
    try:
        yield requested
    finally:
        _LISTENING.clear()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def stopping_the_cell() -> Iterator[None]:
    """In a notebook, raise the stop button's KeyboardInterrupt once the run is saved, so that a loop ends too."""
    _INTERRUPTED.clear()
    yield
    if _INTERRUPTED.is_set() and in_notebook():
        raise KeyboardInterrupt("Training stopped, and its progress is saved. Run the cell again to go on.")


def exit_with_launcher(launcher_pid: int, clean_up: Callable[[], None] = lambda: None) -> None:
    """End this process once its launcher is gone, since an orphan would keep the device and the folder."""

    def watch() -> None:
        while os.getppid() == launcher_pid:
            time.sleep(_POLL_SECONDS)
        _tell("Error: the launcher was killed, so this process ends too. The same command resumes the run.")
        clean_up()
        os._exit(1)

    threading.Thread(target=watch, name="dualtrain-launcher-watch", daemon=True).start()


def _tell(message: str) -> None:
    # Past sys.stderr, whose lock the code that a signal interrupts may hold.
    try:
        os.write(2, f"{message}\n".encode())
    except OSError:  # The terminal has closed. No later message may fail, or the run would end without saving.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
