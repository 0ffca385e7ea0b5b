"""Whether real kernels run. Each try is a subprocess with a timeout, since a broken stack may crash or hang."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from dualtrain.backends.presence import tpu_chips
from dualtrain.commands.doctor.collective import check_collective
from dualtrain.commands.doctor.findings import Finding, pip_install
from dualtrain.commands.doctor.versions import installed, torch_pins

# The last torch whose default build, on CUDA 12, runs on drivers from 525 and on Volta.
_CUDA_12_RELEASE = (2, 8)
ONE_CHIP = {"TPU_VISIBLE_CHIPS": "0", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_PROCESS_BOUNDS": "1,1,1"}
ONE_CHIP |= {"TPU_HOST_BOUNDS": "1,1,1", "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1", "TPU_WORKER_HOSTNAMES": "localhost"}
ONE_CHIP |= {
    "TPU_WORKER_ID": "0",
    "CLOUD_TPU_TASK_ID": "0",
    "TPU_PROCESS_ADDRESSES": "localhost:8476",
    "TPU_PROCESS_PORT": "8476",
}
"""Without these, a worker of a pod waits for all the others as it opens its chips."""


class ProbeFailed(Exception):
    pass


def run_quietly(command: list[str], timeout: float, variables: dict[str, str] | None = None) -> str:
    try:
        result = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            env=os.environ | (variables or {}),
        )
    except subprocess.TimeoutExpired:
        raise ProbeFailed(f"no answer within {timeout:g} s") from None
    except OSError as error:
        raise ProbeFailed(error.strerror) from None
    if result.returncode:
        lines = (result.stderr.strip() or result.stdout.strip()).splitlines()
        raise ProbeFailed(lines[-1][:300] if lines else f"exit status {result.returncode}")
    return result.stdout


def _probe(name: str, timeout: float, variables: dict[str, str] | None = None) -> dict[str, Any]:
    output = run_quietly([sys.executable, "-m", "dualtrain.backends.probes", name], timeout, variables)
    return json.loads(output.splitlines()[-1])


def is_in_a_pod(timeout: float) -> bool:
    with suppress(ProbeFailed):
        return _probe("tpu_workers", timeout)["workers"] > 1
    return False


def check_import(timeout: float, remedy: str | None) -> Finding:
    """`remedy` is that of a version fault, if one was found."""
    try:
        return Finding("import", "ok", f"torch and timm {_probe('torch', timeout)['timm']} load and compute.")
    except ProbeFailed as fault:
        torch = installed("torch")
        remedy = remedy or pip_install(
            "--force-reinstall", *(torch_pins(torch.release) if torch else ["torch"]), "timm"
        )
        return Finding("import", "error", f"torch, torchvision or timm fails to load: {fault}", remedy)


def check_cuda(timeout: float) -> Iterator[Finding]:
    try:
        driver = re.search(r"CUDA Version: *(\d+)\.(\d+)", run_quietly(["nvidia-smi"], timeout))
    except ProbeFailed as fault:
        remedy = "sudo apt-get install nvidia-driver && sudo reboot; for a container, docker run --gpus all"
        yield Finding("driver", "error", f"There is a GPU, but nvidia-smi fails: {fault}", remedy)
        return
    try:
        facts = _probe("cuda", timeout)
    except ProbeFailed as fault:
        yield Finding(
            "kernel", "error", f"CUDA fails to start: {fault}", "nvidia-smi, and end any process that it lists"
        )
        return
    older, built_for = pip_install("--force-reinstall", *torch_pins(_CUDA_12_RELEASE)), facts["built_for"]
    if built_for is None:
        yield Finding("driver", "error", "This torch was built without CUDA.", older)
    elif not facts["cards"]:
        behind = driver is not None and int(driver[1]) < int(built_for.split(".")[0])
        cause = f"the driver runs up to CUDA {driver[1]}.{driver[2]}" if driver and behind else "it finds no GPU"
        remedy = older if behind else "unset CUDA_VISIBLE_DEVICES"
        yield Finding("driver", "error", f"torch was built for CUDA {built_for}, and {cause}.", remedy)
    else:
        yield Finding("driver", "ok", f"It runs torch's CUDA {built_for}.")
    for card in facts["cards"]:
        yield from _check_card(card["name"], card["capability"][0], card.get("fault"), older)
    if len(facts["cards"]) > 1 and not any(card.get("fault") for card in facts["cards"]):
        yield check_collective(len(facts["cards"]), timeout)


def _check_card(name: str, capability: int, fault: str | None, older: str) -> Iterator[Finding]:
    if fault is None:
        yield Finding("kernel", "ok", f"A convolution ran on the {name}.")
        text = "Native." if capability >= 8 else "Emulated and slow, so hardware.precision=auto takes fp16."
        yield Finding("bf16", "ok", text)
    elif "out of memory" in fault or "busy" in fault:
        yield Finding(
            "kernel", "error", f"The {name} is taken: {fault}", "nvidia-smi, and end the process that it lists"
        )
    else:
        remedy = older if capability < 9 else pip_install("--upgrade", "torch", "torchvision")
        if capability < 7:  # Default builds have dropped Pascal, as in the P100.
            remedy = f'{older} --index-url "$INDEX", with the index that pytorch.org lists for CUDA 12.6'
        yield Finding("kernel", "error", f"This torch has no kernels for the {name}: {fault}", remedy)


def check_xla(timeout: float, has_tpu: bool) -> Finding:
    device = "TPU" if has_tpu else "CPU"  # Never left to torch_xla, which would ask the network.
    try:
        _probe("xla", timeout, {"PJRT_DEVICE": device} | (ONE_CHIP if has_tpu else {}))
        place = f"one of {tpu_chips()} TPU chip(s)" if has_tpu else "XLA's CPU"
        return Finding("xla kernel", "ok", f"A bf16 kernel ran on {place}.")
    except ProbeFailed as fault:
        remedy = pip_install("--force-reinstall", "--no-deps", f"torch-xla=={installed('torch-xla')}")
        if has_tpu and re.search("busy|in use|no answer", str(fault)):
            remedy = "sudo fuser -k /dev/accel* /dev/vfio/*; in a notebook, restart the kernel"
        return Finding("xla kernel", "error", f"torch-xla can't run a kernel on the {device}: {fault}", remedy)
