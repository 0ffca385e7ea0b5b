"""Replicas in fresh interpreters: one for each GPU of a plain `train`, and whatever a notebook starts.

Nothing is forked, so the caller may have used CUDA already, and needs no `__main__` guard.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from dualtrain.backends.processes.mailbox import fetch, post, post_failure, raise_first_failure
from dualtrain.backends.processes.signals import SUPERVISED, exit_with_launcher, stop_requests, stop_signals
from dualtrain.backends.processes.supervising import supervise
from dualtrain.backends.protocol import Backend, Launcher, Result
from dualtrain.errors import RunError
from dualtrain.system.cgroups import usable_cores
from dualtrain.system.notebooks import in_notebook

_CHILD = "import sys; from {module} import serve; serve(*sys.argv[1:])"


@dataclass(frozen=True)
class ProcessLauncher:
    inner: Launcher
    """What each process launches with."""
    ranks: int

    def launch(self, replica: Callable[[Backend], Result]) -> Result:
        with (
            tempfile.TemporaryDirectory(prefix="dualtrain-") as name,
            stop_requests(quiet=True) as stop,
            ExitStack() as stack,
        ):
            mailbox, port = Path(name), _free_port()
            post(mailbox, "work", (self.inner, replica))
            children = [self._start(mailbox, rank, port, stack) for rank in range(self.ranks)]
            killed = _first_killed(children, stop)
            if killed is not None:
                raise RunError(
                    f"Replica {killed} was killed by {signal.Signals(-children[killed].returncode).name}, as when the "
                    "host's RAM runs out. The same command resumes the run."
                )
            raise_first_failure(mailbox)
            if any(child.returncode for child in children):
                raise RunError("A replica could not start. Its output gives the cause, and `dualtrain doctor` may too.")
            return fetch(mailbox / "result-0")

    def _start(self, mailbox: Path, rank: int, port: int, stack: ExitStack) -> subprocess.Popen[str]:
        variables = child_variables()
        if self.ranks > 1:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": self.ranks, "LOCAL_WORLD_SIZE": self.ranks}
            variables |= {name: str(value) for name, value in place.items()}
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            variables.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // self.ranks)))
        output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} if in_notebook() else {}
        child = start_child(mailbox, rank, variables, **output)
        if child.stdout is not None:  # A cell shows sys.stderr, not the process's descriptors.
            relay = threading.Thread(target=_relay, args=(child.stdout,), daemon=True)
            relay.start()
            stack.callback(relay.join, 5)
        stack.callback(child.wait)
        stack.callback(child.kill)
        return child


def child_variables() -> dict[str, str]:
    variables = {**os.environ, SUPERVISED: "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    variables.pop("FORCE_COLOR", None)  # A kernel sets it, and the pipe would pass for a terminal.
    return variables


def start_child(
    mailbox: Path, rank: int, variables: dict[str, str], module: str = __name__, **output: Any
) -> subprocess.Popen[str]:
    """Start a process in which the module's `serve` does the mailbox's work, in a process group of its own."""
    command = [sys.executable, "-c", _CHILD.format(module=module), str(mailbox), str(rank), str(os.getpid())]
    # The child inherits the mask, so a request to stop waits until it can be honoured.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        return subprocess.Popen(command, env=variables, text=True, errors="replace", start_new_session=True, **output)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _first_killed(children: list[subprocess.Popen[str]], stop: threading.Event) -> int | None:
    """Wait until all have ended. Returns a rank that a signal ended, other than the supervisor's."""

    def running() -> set[subprocess.Popen[str]]:
        return {child for child in children if child.poll() is None}

    ended_here = supervise(running, lambda: not running(), lambda: any(child.poll() for child in children), stop)
    return next((rank for rank, child in enumerate(children) if child.returncode < 0 and child not in ended_here), None)


def _relay(output: IO[str]) -> None:
    with output:
        for line in output:
            print(line, end="", file=sys.stderr, flush=True)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def serve(folder: str, rank: str, supervisor_pid: str) -> None:
    """A child's whole life."""
    mailbox = Path(folder)
    exit_with_launcher(int(supervisor_pid), partial(shutil.rmtree, mailbox, ignore_errors=True))
    try:
        launcher, replica = fetch(mailbox / "work")
        post(mailbox, f"result-{rank}", launcher.launch(replica))
    except BaseException as error:
        post_failure(mailbox, int(rank), error)
        sys.stderr.flush()
        os._exit(1)  # A collective that the others never join would hold up an orderly exit.
