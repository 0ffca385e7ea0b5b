"""Joining CUDA's ranks with NCCL and the CPU's with gloo, alone or under `accelerate launch`, `torchrun` and `srun`."""

import atexit
import gc
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.distributed.nn  # Loaded after joining, as by DDP, its default arguments would hold the group for ever.

from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.eager.cpu import keeping_freed_memory
from dualtrain.backends.eager.groups import forget_groups
from dualtrain.backends.eager.nccl import prepare_nccl
from dualtrain.backends.processes.signals import exit_with_launcher, stop_requests
from dualtrain.backends.protocol import Backend, Result
from dualtrain.backends.targets import cpu_traits
from dualtrain.errors import RunError, UserError
from dualtrain.recipe.schema import Precision
from dualtrain.system.slurm import gpus_of_the_step

_FAREWELL_SECONDS = 20
_PATIENCE = timedelta(minutes=20)
"""In place of NCCL's 10: after a trial the first rank has its code compiled, and waits for the others to compile."""


@dataclass(frozen=True)
class EagerLauncher:
    """The processes already exist, so launching is joining them."""

    kind: str
    precision: Literal["auto", Precision]
    cache_dir: str | None = None
    """Where compiled code is kept."""
    card: int | None = None
    """For a process by itself. By default, torch's current one."""

    def launch(self, replica: Callable[[Backend], Result]) -> Result:
        with stop_requests() as stop, ExitStack() as settings:
            device = self._join()
            backend: Backend
            alone = replace(self, card=device.index)
            if device.type == "cuda":
                from dualtrain.backends.eager.cuda import CudaBackend, tuned_for

                backend = CudaBackend(device, self.precision, stop.is_set, self.cache_dir, alone)
                settings.enter_context(tuned_for(backend.traits.precision))
                backend.warm_up_collectives()
            else:
                backend = EagerBackend(device, cpu_traits(self.precision), "cpu", stop.is_set, self.cache_dir, alone)
                settings.enter_context(keeping_freed_memory())
            with _lost_rank_as_error():
                return replica(backend)

    def _join(self) -> torch.device:
        if self.card is not None:
            torch.cuda.set_device(self.card)
        if "LOCAL_RANK" not in os.environ and "RANK" not in os.environ:
            return torch.device("cuda", torch.cuda.current_device()) if self.kind == "cuda" else torch.device("cpu")
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if self.kind == "cuda" and ranks_here > (gpus := max(torch.cuda.device_count(), gpus_of_the_step())):
            raise UserError(f"{ranks_here} processes were launched for {gpus} GPUs: use fewer.")
        if self.kind == "cuda" and "LOCAL_RANK" not in os.environ:  # As under Kubeflow. accelerate needs it to join.
            os.environ["LOCAL_RANK"] = str(int(os.environ["RANK"]) % torch.cuda.device_count())
        if "TORCHELASTIC_RUN_ID" in os.environ and not dist.is_initialized():
            exit_with_launcher(os.getppid())
            _check_launcher_answers()
        os.environ["USE_TORCH_XLA"] = "0"  # Or accelerate takes XLA wherever torch_xla is installed.
        from accelerate import PartialState

        if self.kind == "cuda":
            prepare_nccl()
        options: dict[str, Any] = (
            {"backend": "gloo"} if self.kind == "cpu" else {"backend": "nccl", "timeout": _PATIENCE}
        )
        state = PartialState(cpu=self.kind == "cpu", **options)
        atexit.register(_leave, state.destroy_process_group)
        return state.device if self.kind == "cuda" else torch.device("cpu")


def _check_launcher_answers() -> None:
    """One that was killed while this process started would be waited for, for half an hour."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    try:
        socket.create_connection(address, _FAREWELL_SECONDS).close()
    except ConnectionRefusedError:
        raise RunError(f"The launcher at {address[0]}:{address[1]} has ended. Run the same command again.") from None
    except OSError:
        pass  # torch's own connection tries again, and says what is wrong.


def _leave(destroy_process_group: Callable[[], None]) -> None:
    # After a fault NCCL may wait for ranks that never come, and the launcher acts only once a process has ended.
    signal.alarm(_FAREWELL_SECONDS)
    # Garbage such as DDP would keep the groups' threads running, and one that frees a tensor while the interpreter
    # ends aborts the process. It goes first: as a group's last owner, it would join those threads holding the GIL.
    forget_groups()
    gc.unfreeze()
    gc.collect()
    destroy_process_group()
    signal.alarm(0)


@contextmanager
def _lost_rank_as_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo/transport" not in str(error):
            raise
        raise RunError(
            f"Rank {dist.get_rank()} lost contact with another rank, whose own output gives the cause. "
            f"The same command resumes the run. ({str(error).splitlines()[0]})"
        ) from error
