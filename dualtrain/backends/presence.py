"""Which accelerators a machine has, seen without torch."""

import os
from pathlib import Path

_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_PCI_DEVICES = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
ONLY_TORCH_TPU = (
    "This machine has torch-tpu, which succeeds torch-xla and which dualtrain can't use. torch-xla ends at 2.9."
)


def has_tpu() -> bool:
    return tpu_chips() > 0


def tpu_chips() -> int:
    return sum(
        vendor.read_text().strip() == _GOOGLE_PCI_VENDOR
        and vendor.with_name("device").read_text().strip() in _TPU_PCI_DEVICES
        for vendor in Path("/sys/bus/pci/devices").glob("*/vendor")
    )


def gpu_count() -> int:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return 0 if hidden else len(list(Path("/dev").glob("nvidia[0-9]*")))


def has_gpu() -> bool:
    return gpu_count() > 0
