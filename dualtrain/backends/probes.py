"""Tries a device, for `doctor`, in a process of its own: `python -m dualtrain.backends.probes torch|cuda|xla`."""

import json
import sys
from typing import Any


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


def _xla() -> dict[str, Any]:
    import torch
    import torch_xla

    total = (torch.ones(2, device=torch_xla.device(), dtype=torch.bfloat16) * 2).sum().item()
    return {"sum": total, "devices": torch_xla.runtime.global_runtime_device_count()}


if __name__ == "__main__":
    print(json.dumps({"torch": _torch, "cuda": _cuda, "xla": _xla}[sys.argv[1]]()))
