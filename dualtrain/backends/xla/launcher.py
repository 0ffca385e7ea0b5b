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
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, Literal, NoReturn

import psutil

from dualtrain.backends.presence import has_tpu, tpu_chips
from dualtrain.backends.processes.mailbox import fetch, post, post_failure, raise_first_failure
from dualtrain.backends.processes.signals import exit_with_launcher, stop_requests, stop_signals
from dualtrain.backends.processes.supervising import supervise
from dualtrain.backends.protocol import Backend, Result, Traits
from dualtrain.backends.targets import xla_traits
from dualtrain.backends.xla.rehearsal import Lockstep, is_rehearsal, rehearsal_environment
from dualtrain.console import warn_of_change
from dualtrain.errors import RunError, UserError
from dualtrain.recipe.schema import Precision
from dualtrain.system.cgroups import usable_cores

_STRAGGLER_SECONDS = 20
_SET_UP_LOCK = threading.Lock()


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
            _wait_for(spawned, stop, mailbox, strangers)
            return _outcome(spawned, mailbox)


@contextmanager
def _environment() -> Iterator[None]:
    before = dict(os.environ)
    os.environ.setdefault("PJRT_DEVICE", "TPU")
    if is_rehearsal():
        os.environ.update(rehearsal_environment())
    else:
        _free_topology()
        # Or each chip's process would start a thread for every core of the host.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // max(1, tpu_chips()))))
        # By default the host may run 32 graphs ahead, each with its micro-batch on the device, outside the plan.
        os.environ.setdefault("XLA_TPU_MAX_INFLIGHT_COMPUTATIONS", "2")
    # These would change the result behind autocast's back.
    for variable in ["XLA_USE_BF16", "XLA_DOWNCAST_BF16"]:
        os.environ.pop(variable, None)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _free_topology() -> None:
    """torch_xla gives each chip's process a number and a port, but only where the environment has none.

    Kaggle's and some clusters' describe one process for each host, so that all would claim the same place.
    """
    if os.environ.get("TPU_PROCESS_BOUNDS") == "1,1,1" and "KAGGLE_KERNEL_RUN_TYPE" not in os.environ:
        return  # One process was asked for, perhaps beside others with other ports.
    if (host := os.environ.pop("CLOUD_TPU_TASK_ID", None)) is not None:
        os.environ.setdefault("TPU_WORKER_ID", host)  # Without a metadata server, the host's number is read here.
    for variable in ["TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT"]:
        os.environ.pop(variable, None)


def _spawn(replica: "_Summons") -> None:
    if os.environ["PJRT_DEVICE"] == "TPU" and not has_tpu():  # torch_xla would ask for a pool of 0 processes.
        raise UserError(
            "PJRT_DEVICE is TPU, and this machine has no TPU chip. To rehearse on the CPU, set "
            "PJRT_DEVICE=CPU CPU_NUM_DEVICES=8."
        )
    try:
        import torch_xla.distributed.xla_multiprocessing as xmp
    except ImportError as error:
        raise UserError(
            f"torch_xla fails to import ({error}). Install torch and torch-xla of the same version."
        ) from None
    # Replicas inherit this thread's mask, so these signals never kill one, not even while it starts.
    # Starting the resource tracker later would lift the mask.
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    xmp.spawn(replica)


def _wait_for(spawned: Future[None], stop: threading.Event, mailbox: Path, strangers: set[psutil.Process]) -> None:
    processes: set[psutil.Process] = set()
    patience = math.inf

    def failed() -> bool:
        nonlocal patience
        processes.update(_replica_processes(strangers))
        if not all(map(_is_alive, processes)):  # As is also the case while they end in good order.
            patience = min(patience, time.monotonic() + _STRAGGLER_SECONDS)
        return any(mailbox.glob("failure-*")) or time.monotonic() > patience

    supervise(lambda: processes | _replica_processes(strangers), spawned.done, failed, stop)


def _replica_processes(strangers: set[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for child in set(psutil.Process().children()) - strangers:
        with suppress(psutil.Error):
            if "--multiprocessing-fork" in child.cmdline():
                found.add(child)
    return found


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
            from dualtrain.backends.xla.backend import XlaBackend

            if self.lockstep is None:
                with _SET_UP_LOCK:  # On a v2 or v3, a chip's two cores are threads of one process.
                    _set_up_compiler(self.traits.precision)
            backend = XlaBackend(self.traits, self.lockstep, _stop_is_pending)
            post(self.mailbox, f"result-{index:06d}", self.function(backend))
        except BaseException as error:
            _fail(self.mailbox, index, error)


def _fail(mailbox: Path, index: int, error: BaseException) -> NoReturn:
    post_failure(mailbox, index, error)
    sys.stderr.flush()
    os._exit(1)  # The other threads of this process wait in a collective and would never return.


@cache
def _set_up_compiler(precision: Precision) -> None:
    """Once in each process, before its first graph."""
    import torch_xla.backends

    if precision == "fp32":
        torch_xla.backends.set_mat_mul_precision("highest")  # Otherwise a TPU rounds the factors to bf16.


def _stop_is_pending() -> bool:
    """The signals are blocked in a replica, so they stay pending, where each of its threads sees them."""
    return not signal.sigpending().isdisjoint(stop_signals())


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
    _report_failed_starts(mailbox)
    return fetch(mailbox / "work")


def _report_failed_starts(mailbox: Path) -> None:
    """The pool keeps one process's error, such as a busy chip, until the others end, and they wait for that one.

    torch_xla's initialiser is unpickled by its name, just after the summons.
    """
    try:
        from torch_xla._internal import pjrt

        initialize = pjrt.initialize_multiprocess
    except (ImportError, AttributeError):
        warn_of_change("torch_xla", "a chip that can't be opened may leave the others waiting")
        return

    def reporting(local_rank: int, *others: Any, **named: Any) -> None:
        try:
            initialize(local_rank, *others, **named)
        except Exception as error:
            cause = RunError(f"XLA's process {local_rank} could not open its device: {error} Try `dualtrain doctor`.")
            _fail(mailbox, local_rank, cause)

    pjrt.initialize_multiprocess = reporting
