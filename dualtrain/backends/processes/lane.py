"""A lane: a process that has one device and a share of the host, and does one piece of work after another.

It lives on between pieces, since starting torch and a GPU takes many seconds.
"""

import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from dualtrain.backends.processes.launcher import child_variables, start_child
from dualtrain.backends.processes.mailbox import fetch, post, post_failure, raise_first_failure
from dualtrain.backends.processes.signals import exit_with_launcher, stop_requests
from dualtrain.errors import RunError
from dualtrain.system.cgroups import LANES, usable_cores

_DONE = "\x04dualtrain: done"
"""Ends a piece's output, so that all its lines come before its result."""
_FAREWELL_SECONDS = 30


class Lane:
    """The `number`th of `count` lanes. One thread calls it, and any other may stop it."""

    def __init__(self, number: int, count: int, on_gpu: bool) -> None:
        self._number, self._variables = number, child_variables() | {LANES: str(count)}
        self._variables.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))
        if on_gpu:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            self._variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[number].strip() if visible else str(number)
        self._mailbox = Path(tempfile.mkdtemp(prefix="dualtrain-"))
        self._child: subprocess.Popen[str] | None = None
        self._stopped, self._starting = False, threading.Lock()

    def call(self, work: Callable[[], Any], on_line: Callable[[str], None]) -> Any:
        """Return the work's result, or raise its error. `on_line` gets what it prints.

        After an error the next call starts a fresh process, since a GPU's fault lasts for the life of one.
        """
        for old in self._mailbox.iterdir():
            old.unlink()
        post(self._mailbox, "work", work)
        child = self._process()
        assert child.stdin is not None and child.stdout is not None
        with suppress(BrokenPipeError):
            print(file=child.stdin, flush=True)
        for line in child.stdout:
            text, done, _ = line.rstrip("\n").partition(_DONE)
            if text:
                on_line(text)
            if done:
                break
        if (self._mailbox / "result").exists():
            return fetch(self._mailbox / "result")
        self._end_process()
        raise_first_failure(self._mailbox)
        if child.returncode < 0:
            raise RunError(
                f"Its process was killed by {signal.Signals(-child.returncode).name}, as when the host's RAM runs out."
            )
        raise RunError(f"Its process ended with status {child.returncode}.")

    def ask_to_stop(self) -> None:
        with self._starting:
            if self._child is not None and not self._stopped:
                self._child.terminate()
            self._stopped = True

    def kill(self) -> None:
        if (child := self._child) is not None:
            child.kill()

    def close(self) -> None:
        self._end_process()
        shutil.rmtree(self._mailbox, ignore_errors=True)

    def _process(self) -> subprocess.Popen[str]:
        with self._starting:
            if self._child is None:
                pipes: dict[str, Any] = {
                    "stdin": subprocess.PIPE,
                    "stdout": subprocess.PIPE,
                    "stderr": subprocess.STDOUT,
                }
                self._child = start_child(self._mailbox, self._number, self._variables, module=__name__, **pipes)
                if self._stopped:
                    self._child.terminate()
            return self._child

    def _end_process(self) -> None:
        if (child := self._child) is not None:
            with suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=_FAREWELL_SECONDS)  # It ends with its input.
            child.kill()
            child.wait()
            self._child = None


def serve(folder: str, number: str, supervisor_pid: str) -> None:
    """A lane's whole life. Each line of its input says that the mailbox holds new work."""
    mailbox, status = Path(folder), 0
    exit_with_launcher(int(supervisor_pid), partial(shutil.rmtree, mailbox, ignore_errors=True))
    # The work itself reads no input, so that a prompt fails and does not wait for ever.
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with stop_requests(quiet=True):
        while status == 0 and requests.readline():
            try:
                post(mailbox, "result", fetch(mailbox / "work")())
            except Exception as error:
                post_failure(mailbox, int(number), error)
                status = 1
            sys.stdout.flush()
            print(_DONE, file=sys.stderr, flush=True)
    gc.freeze()  # Or the interpreter searches all of torch for garbage as it ends.
    sys.exit(status)
