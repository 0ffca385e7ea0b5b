"""The machine's memory, disk and variables."""

import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from dualtrain.commands.doctor.findings import Finding
from dualtrain.system.cgroups import Cgroups, usable_cores
from dualtrain.units import format_bytes

_SHM = Path("/dev/shm")
_LEAST_SHM, _LEAST_RAM, _LEAST_DISK = 1e9, 4e9, 2e9
_BREAKS_SPAWN = {
    "XRT_TPU_CONFIG": "selects a runtime that torch-xla no longer has",
    "XLA_USE_SPMD": "makes all cores one device, where dualtrain starts a replica on each",
    "LOCAL_RANK": "is left from accelerate or torchrun, and the xla backend starts its own replicas",
}


def check_host(gpus: int) -> Iterator[Finding]:
    shm = shutil.disk_usage(_SHM).total if _SHM.is_dir() else 0
    if shm < _LEAST_SHM and gpus > 1:
        text = f"It holds {format_bytes(shm)}, and NCCL passes data between GPUs through it."
        yield Finding("/dev/shm", "warning", text, "docker run --shm-size=2g")
    else:
        yield Finding("/dev/shm", "ok", f"{format_bytes(shm)}. Only several GPUs need it.")
    total = psutil.virtual_memory().total
    ram = min([total, *(limit.bytes for limit in Cgroups().memory_limits())])
    text = f"{format_bytes(ram)} of RAM and {usable_cores()} cores" + ", by the cgroup's limit" * (ram < total)
    if ram < _LEAST_RAM:
        remedy = "docker run --memory=8g" if ram < total else "a machine with 4 GB or more"
        yield Finding("limits", "warning", f"{text}, which leaves little beside torch itself.", remedy)
    else:
        yield Finding("limits", "ok", f"{text}.")
    free, here = shutil.disk_usage(".").free, Path.cwd()
    if free < _LEAST_DISK:
        remedy = f"du -xh -d 1 {shlex.quote(str(here))} | sort -h, and remove some; or run.dir=FOLDER on another disk"
        yield Finding("disk", "warning", f"{here} has {format_bytes(free)} free for checkpoints.", remedy)
    else:
        yield Finding("disk", "ok", f"{here} has {format_bytes(free)} free.")


def check_variables(has_tpu: bool) -> Iterator[Finding]:
    """Check for environment variables that break `xmp.spawn`."""
    faults = {name: why for name, why in _BREAKS_SPAWN.items() if os.environ.get(name)}
    if os.environ.get("XLA_USE_SPMD") == "0":
        del faults["XLA_USE_SPMD"]
    if has_tpu and os.environ.get("PJRT_DEVICE", "TPU") != "TPU":
        faults["PJRT_DEVICE"] = f"is {os.environ['PJRT_DEVICE']}, so the TPU is not used"
    # On Kaggle the launcher removes these itself. On a pod the first lists several hosts, and is right.
    if os.environ.get("TPU_PROCESS_ADDRESSES") == "local" and "KAGGLE_KERNEL_RUN_TYPE" not in os.environ:
        names = [name for name in ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID") if name in os.environ]
        faults |= dict.fromkeys(names, "describes one process, and there is one for each chip")
    for name, why in faults.items():
        yield Finding("variables", "error", f"{name} {why}.", f"unset {name}")
    if not faults:
        yield Finding("variables", "ok", "None stands in the way of xmp.spawn.")
