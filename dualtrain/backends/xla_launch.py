"""`xmp.spawn` under supervision: one replica's failure ends them all, and its cause reaches the caller.

Replicas and the supervisor talk through files in a private folder, since XLA's own rendezvous can't be
used once a replica is gone.
"""

import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, Literal

import psutil

from dualtrain.backends.protocol import Backend, Result, Traits
from dualtrain.backends.signals import STOP_SIGNALS, stop_requests
from dualtrain.backends.xla_rehearsal import Lockstep, is_rehearsal, rehearsal_environment
from dualtrain.errors import RunError, UserError
from dualtrain.recipe.schema import Precision

_POLL_SECONDS = 0.2


def xla_traits(precision: Precision) -> Traits:
    return Traits(
        precision,
        lazy=True,
        optimizer_options={"capturable": True},  # Keeps step counters on the device, where a mask reaches.
        biased_norm_variance=True,
        frozen_norm_backward=False,
    )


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
            spawned = spawner.submit(_spawn, _Replica(replica, xla_traits(precision), lockstep, mailbox))
            _supervise(spawned, stop, mailbox)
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


def _spawn(replica: "_Replica") -> None:
    try:
        import torch_xla.distributed.xla_multiprocessing as xmp
    except ImportError as error:
        raise UserError(
            f"torch_xla fails to import ({error}). Install torch and torch-xla of the same version."
        ) from None
    # Replicas inherit this thread's mask, so a signal to the whole process group reaches the supervisor
    # alone. Starting the resource tracker later would lift the mask.
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    xmp.spawn(replica)


def _supervise(spawned: Future[None], stop: threading.Event, mailbox: Path) -> None:
    while not wait([spawned], _POLL_SECONDS).done:
        if stop.is_set():
            (mailbox / "stop").touch()
        running = [int(path.suffix[1:]) for path in mailbox.glob("running-*")]
        if any(mailbox.glob("failure-*")) or not all(map(_is_alive, running)):
            for pid in running:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _outcome(spawned: Future[None], mailbox: Path) -> Any:
    for failure in sorted(mailbox.glob("failure-*")):
        raise pickle.loads(failure.read_bytes())
    error = spawned.exception()
    if isinstance(error, UserError):
        raise error
    if error is not None:
        raise RunError(
            f"An XLA replica could not start or was killed, as when the host's RAM runs out: {error} "
            "The same command resumes the run."
        ) from error
    return pickle.loads(min(mailbox.glob("result-*")).read_bytes())


@dataclass(frozen=True)
class _Replica:
    function: Callable[[Backend], Any]
    traits: Traits
    lockstep: Lockstep | None
    mailbox: Path

    def __call__(self, index: int) -> None:
        from dualtrain.backends.xla import XlaBackend

        threading.Thread(target=_exit_with_parent, daemon=True).start()
        backend = XlaBackend(self.traits, self.lockstep, (self.mailbox / "stop").exists)
        running = self.mailbox / f"running-{backend.rank}.{os.getpid()}"
        running.touch()
        try:
            self._post("result", backend.rank, self.function(backend))
        except BaseException as error:
            try:
                if not isinstance(error, UserError | RunError):
                    error = RunError(f"Replica {backend.rank} failed:\n{traceback.format_exc()}")
                self._post("failure", backend.rank, error)
            except OSError:
                traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)  # The other threads of this process wait in a collective and would never return.
        running.unlink()

    def _post(self, kind: str, rank: int, content: Any) -> None:
        draft = self.mailbox / f"draft-{rank}"
        draft.write_bytes(pickle.dumps(content))
        draft.rename(self.mailbox / f"{kind}-{rank:06d}")


def _exit_with_parent() -> None:
    from multiprocessing import parent_process

    parent = parent_process()
    while parent is not None and parent.is_alive():
        time.sleep(_POLL_SECONDS)
    os._exit(1)
