"""Which backend runs a recipe. A broken accelerator is an error, never a reason to use the CPU."""

import importlib.util
import os
from pathlib import Path

import torch

from dualtrain.backends.protocol import Launcher
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Hardware

_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_PCI_DEVICES = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def choose_launcher(hardware: Hardware) -> Launcher:
    name = hardware.backend if hardware.backend != "auto" else _detect()
    if name == "xla":
        _require_xla(hardware)
        from dualtrain.backends.xla_launch import XlaLauncher

        return XlaLauncher(hardware.precision)
    if name == "cuda" and not torch.cuda.is_available():
        cause = "finds no usable GPU: check nvidia-smi" if torch.version.cuda else "was built without CUDA"
        raise UserError(
            f"The cuda backend can't start: torch {torch.__version__} {cause}. Install a CUDA build of torch "
            "that suits the driver (pytorch.org), or set hardware.backend=cpu."
        )
    from dualtrain.backends.eager import EagerLauncher

    return EagerLauncher(name, hardware.precision)


def _detect() -> str:
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return "cpu"
    if os.environ.get("PJRT_DEVICE") == "TPU" or _has_tpu():
        return "xla"
    return "cuda" if torch.cuda.is_available() or _has_gpu() else "cpu"


def _has_tpu() -> bool:
    return any(
        vendor.read_text().strip() == _GOOGLE_PCI_VENDOR
        and vendor.with_name("device").read_text().strip() in _TPU_PCI_DEVICES
        for vendor in Path("/sys/bus/pci/devices").glob("*/vendor")
    )


def _has_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def _require_xla(hardware: Hardware) -> None:
    if importlib.util.find_spec("torch_xla") is None:
        raise UserError(
            "The xla backend needs torch-xla and the torch of the same version: "
            "pip install torch==2.9.0 torchvision==0.24.0 'torch-xla[tpu]==2.9.0'. "
            "Or set hardware.backend=cpu."
        )
    if "PJRT_DEVICE" not in os.environ and not _has_tpu():
        raise UserError("The xla backend finds no TPU. To rehearse on the CPU, set PJRT_DEVICE=CPU CPU_NUM_DEVICES=8.")
    if hardware.precision == "fp16":
        raise UserError("hardware.precision is fp16, which the xla backend lacks: use bf16 or fp32.")
    if "LOCAL_RANK" in os.environ:
        raise UserError("The xla backend starts its own replicas: use launch/tpu.sh, not accelerate or torchrun.")
