"""Tries a device, for `doctor`, in a process of its own: `python -m dualtrain.backends.probes NAME ARGUMENTS...`."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

_EXCHANGED_FLOATS = 2**22  # As large as a bucket of gradients, so that NCCL takes the path that training does.


def _torch() -> dict[str, Any]:
    import timm
    import torch

    return {"timm": timm.__version__, "sum": torch.ones(2).sum().item()}


def _cuda() -> dict[str, Any]:
    import torch

    facts: dict[str, Any] = {"built_for": torch.version.cuda, "cards": []}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = {"name": torch.cuda.get_device_name(index), "capability": torch.cuda.get_device_capability(index)}
        try:
            ones = torch.ones(1, 8, 8, 8, device=f"cuda:{index}")
            torch.nn.functional.conv2d(ones, ones).item()
        except RuntimeError as error:
            card["fault"] = str(error).splitlines()[0]
        facts["cards"].append(card)
    return facts


def _collective(library: str, meeting_file: str, rank: str, ranks: str) -> dict[str, Any]:
    """One rank's part of a sum."""
    import torch
    import torch.distributed as dist

    device, count = torch.device("cpu"), int(ranks)
    if library == "nccl":
        from dualtrain.backends.eager.nccl import prepare_nccl

        os.environ["USE_TORCH_XLA"] = "0"  # Or accelerate takes XLA wherever torch_xla is installed.
        prepare_nccl()
        torch.cuda.set_device(device := torch.device("cuda", int(rank)))
    dist.init_process_group(library, store=dist.FileStore(meeting_file, count), rank=int(rank), world_size=count)
    total = torch.full((_EXCHANGED_FLOATS,), int(rank) + 1.0, device=device)
    dist.all_reduce(total)
    if not (total == count * (count + 1) / 2).all():
        sys.exit("the sum is wrong")
    dist.destroy_process_group()
    return {"ranks": count}


def _xla() -> dict[str, Any]:
    import torch
    import torch_xla

    total = (torch.ones(2, device=torch_xla.device(), dtype=torch.bfloat16) * 2).sum().item()
    return {"sum": total}


def _tpu_workers() -> dict[str, Any]:
    """It opens no chip."""
    from torch_xla._internal import tpu

    return {"workers": tpu.num_tpu_workers()}


_PROBES: dict[str, Callable[..., dict[str, Any]]] = {
    "torch": _torch,
    "cuda": _cuda,
    "collective": _collective,
    "xla": _xla,
    "tpu_workers": _tpu_workers,
}

if __name__ == "__main__":
    print(json.dumps(_PROBES[sys.argv[1]](*sys.argv[2:])))
