"""`xmp.spawn` under supervision: one replica's failure ends them all, and its cause reaches the caller.

Replicas and the supervisor talk through files in a private folder, since XLA's own rendezvous can't be
used once a replica is gone.
"""

import math
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, Literal

import psutil

from dualtrain.backends.mailbox import fetch, post, post_failure, raise_first_failure
from dualtrain.backends.protocol import Backend, Result, Traits
from dualtrain.backends.signals import STOP_SIGNALS, exit_with_launcher, stop_requests
from dualtrain.backends.targets import xla_traits
from dualtrain.backends.xla_rehearsal import Lockstep, is_rehearsal, rehearsal_environment
from dualtrain.errors import RunError, UserError
from dualtrain.recipe.schema import Precision

_POLL_SECONDS = 0.2
_STRAGGLER_SECONDS = 20


@dataclass(frozen=True)
class XlaLauncher:
    precision: Literal["auto", Precision]

    def launch(self, replica: Callable[[Backend], Result]) -> Result:
        lockstep = Lockstep(int(os.environ.get("CPU_NUM_DEVICES", 1))) if is_rehearsal() else None
        precision = ("fp32" if lockstep else "bf16") if self.precision == "auto" else self.precision
        with (
            tempfile.TemporaryDirectory(prefix="dualtrain-") as name,
            _environment(),
            stop_requests() as stop,
            ThreadPoolExecutor(1) as spawner,
        ):
            mailbox = Path(name)
            post(mailbox, "work", _Replica(replica, xla_traits(precision), lockstep, mailbox))
            strangers = set(psutil.Process().children())
            spawned = spawner.submit(_spawn, _Summons(mailbox))
            _supervise(spawned, stop, mailbox, strangers)
            return _outcome(spawned, mailbox)


@contextmanager
def _environment() -> Iterator[None]:
    before = dict(os.environ)
    os.environ.setdefault("PJRT_DEVICE", "TPU")
    if is_rehearsal():
        os.environ.update(rehearsal_environment())
    # The first two would change the result behind autocast's back. Kaggle's others break the spawn.
    kaggle = ["TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID"] if "KAGGLE_KERNEL_RUN_TYPE" in before else []
    for variable in ["XLA_USE_BF16", "XLA_DOWNCAST_BF16", *kaggle]:
        os.environ.pop(variable, None)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _spawn(replica: "_Summons") -> None:
    try:
        import torch_xla.distributed.xla_multiprocessing as xmp
    except ImportError as error:
        raise UserError(
            f"torch_xla fails to import ({error}). Install torch and torch-xla of the same version."
        ) from None
    # Replicas inherit this thread's mask, so these signals never kill one, not even while it starts.
    # Starting the resource tracker later would lift the mask.
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    xmp.spawn(replica)


def _supervise(spawned: Future[None], stop: threading.Event, mailbox: Path, strangers: set[psutil.Process]) -> None:
    """Pass a request to stop on, and see that no process outlives a failed one. They would wait for it for ever."""
    processes: set[psutil.Process] = set()
    patience = math.inf
    try:
        while not wait([spawned], _POLL_SECONDS).done:
            processes |= _replica_processes(strangers)
            if stop.is_set():
                _send(signal.SIGTERM, processes)
            if not all(map(_is_alive, processes)):  # As is also the case while they end in good order.
                patience = min(patience, time.monotonic() + _STRAGGLER_SECONDS)
            if any(mailbox.glob("failure-*")) or time.monotonic() > patience:
                _send(signal.SIGKILL, processes)
    finally:
        while not spawned.done():
            _send(signal.SIGKILL, _replica_processes(strangers))
            wait([spawned], _POLL_SECONDS)


def _replica_processes(strangers: set[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for child in set(psutil.Process().children()) - strangers:
        with suppress(psutil.Error):
            if "--multiprocessing-fork" in child.cmdline():
                found.add(child)
    return found


def _send(number: signal.Signals, processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _outcome(spawned: Future[None], mailbox: Path) -> Any:
    raise_first_failure(mailbox)
    error = spawned.exception()
    if isinstance(error, UserError):
        raise error
    if error is not None:
        raise RunError(
            f"An XLA replica could not start or was killed, as when the host's RAM runs out: {error} "
            "The same command resumes the run."
        ) from error
    return fetch(min(mailbox.glob("result-*")))


@dataclass(frozen=True)
class _Replica:
    function: Callable[[Backend], Any]
    traits: Traits
    lockstep: Lockstep | None
    mailbox: Path

    def __call__(self, index: int) -> None:
        try:
            from dualtrain.backends.xla import XlaBackend

            backend = XlaBackend(self.traits, self.lockstep, _stop_is_pending)
            post(self.mailbox, f"result-{index:06d}", self.function(backend))
        except BaseException as error:
            post_failure(self.mailbox, index, error)
            sys.stderr.flush()
            os._exit(1)  # The other threads of this process wait in a collective and would never return.


def _stop_is_pending() -> bool:
    """The signals are blocked in a replica, so they stay pending, where each of its threads sees them."""
    return not signal.sigpending().isdisjoint(STOP_SIGNALS)


@dataclass(frozen=True)
class _Summons:
    """Unpickles as the `_Replica` in the mailbox.

    It fits a pipe's buffer. A process that still read a large job from its pipe when the supervisor was
    killed would wait for the rest for ever.
    """

    mailbox: Path

    def __call__(self, index: int) -> None:
        raise NotImplementedError("Only the unpickled form is called.")

    def __reduce__(self) -> tuple[Any, ...]:
        return _answer, (self.mailbox, os.getpid())


def _answer(mailbox: Path, supervisor_pid: int) -> _Replica:
    exit_with_launcher(supervisor_pid, partial(shutil.rmtree, mailbox, ignore_errors=True))
    return fetch(mailbox / "work")
