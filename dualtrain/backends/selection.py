"""Which backend runs a recipe. A broken accelerator is an error, never a reason to use the CPU."""

import importlib.util
import os

import torch

from dualtrain.backends.presence import ONLY_TORCH_TPU, has_gpu, has_tpu
from dualtrain.backends.processes.launcher import ProcessLauncher
from dualtrain.backends.processes.signals import SUPERVISED
from dualtrain.backends.protocol import Launcher
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Hardware
from dualtrain.system import slurm
from dualtrain.system.notebooks import in_notebook


def choose_launcher(hardware: Hardware) -> Launcher:
    name = backend_name(hardware)
    if name == "xla":
        _require_xla(hardware)
        from dualtrain.backends.xla.launcher import XlaLauncher

        # A kernel's own process stays clear of torch_xla, so that a cell can be run again.
        xla = XlaLauncher(hardware.precision)
        return ProcessLauncher(xla, 1) if in_notebook() else xla
    if name == "cuda" and not torch.cuda.is_available():
        cause = "finds no usable GPU: check nvidia-smi" if torch.version.cuda else "was built without CUDA"
        raise UserError(
            f"The cuda backend can't start: torch {torch.__version__} {cause}. Install a CUDA build of torch "
            "that suits the driver (pytorch.org), or set hardware.backend=cpu."
        )
    from dualtrain.backends.eager.launcher import EagerLauncher

    if not {"RANK", "LOCAL_RANK", SUPERVISED} & os.environ.keys():  # Within a task, another launcher has the say.
        os.environ.update(slurm.rank_variables())
    launcher = EagerLauncher(name, hardware.precision, hardware.cache_dir)
    ranks = _ranks_to_start(name, hardware)
    return ProcessLauncher(launcher, ranks) if ranks > 1 else launcher


def _ranks_to_start(name: str, hardware: Hardware) -> int:
    if "RANK" in os.environ or "LOCAL_RANK" in os.environ:
        return 1  # A launcher has started them.
    devices = torch.cuda.device_count() if name == "cuda" else 1
    if hardware.replicas == "auto":
        return devices
    if name == "cuda" and hardware.replicas > devices:
        raise UserError(f"hardware.replicas is {hardware.replicas}, and there are {devices} GPUs: lower it.")
    return hardware.replicas


def backend_name(hardware: Hardware) -> str:
    if hardware.backend != "auto":
        return hardware.backend
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return "cpu"
    if os.environ.get("PJRT_DEVICE") == "TPU" or has_tpu():
        return "xla"
    return "cuda" if torch.cuda.is_available() or has_gpu() else "cpu"


def _require_xla(hardware: Hardware) -> None:
    if importlib.util.find_spec("torch_xla") is None:
        other = f"{ONLY_TORCH_TPU} " if importlib.util.find_spec("torch_tpu") else ""
        raise UserError(
            f"{other}The xla backend needs torch-xla and the torch of the same version: "
            "pip install torch==2.9.0 torchvision==0.24.0 'torch-xla[tpu]==2.9.0'. "
            "Or set hardware.backend=cpu."
        )
    if "PJRT_DEVICE" not in os.environ and not has_tpu():
        raise UserError("The xla backend finds no TPU. To rehearse on the CPU, set PJRT_DEVICE=CPU CPU_NUM_DEVICES=8.")
    if hardware.precision == "fp16":
        raise UserError("hardware.precision is fp16, which the xla backend lacks: use bf16 or fp32.")
    if "LOCAL_RANK" in os.environ:
        raise UserError("The xla backend starts its own replicas: use launch/tpu.sh, not accelerate or torchrun.")
