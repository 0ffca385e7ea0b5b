"""As an entry module: the second of two ranks joins through accelerate's real CUDA branch, on a torch without GPUs.

It prints what was asked of torch.
"""

import json
import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from dualtrain.backends.eager import launcher

events = []


def pretend(patch, owner, **answers):
    for name, answer in answers.items():
        patch.setattr(owner, name, answer if callable(answer) else lambda *_, answer=answer, **__: answer)


def note(event, answer=None):
    events.append(event)
    return answer


if __name__ == "__main__":
    os.environ["USE_TORCH_XLA"] = "0"  # As the launcher does before it imports accelerate.
    from accelerate import state

    patch, card = pytest.MonkeyPatch(), SimpleNamespace(name="Tesla T4", major=7, total_memory=10**10)
    pretend(patch, torch.cuda, is_available=True, device_count=2, get_device_properties=card, get_device_name=card.name)
    pretend(patch, torch.cuda, Stream=None, reset_peak_memory_stats=None, set_per_process_memory_fraction=None)
    pretend(patch, torch.cuda, memory_reserved=0, mem_get_info=lambda _: note("measured", (10**10, 10**10)))
    pretend(patch, torch.cuda, set_device=lambda device: note(f"took {device}"))
    pretend(patch, torch.accelerator, is_available=True, current_accelerator=torch.device("cuda"))
    pretend(patch, torch, ones=torch.ones(1), zeros=torch.zeros(1))
    pretend(patch, dist, init_process_group=lambda backend, **_: note(f"joined with {backend}"))
    pretend(patch, dist, is_initialized=lambda: bool(events), get_rank=1, get_world_size=2, destroy_process_group=None)
    for name in ("all_reduce", "all_gather", "broadcast"):
        patch.setattr(dist, name, lambda *_, name=name, **__: note(name))
    pretend(patch, state, check_cuda_p2p_ib_support=True)
    pretend(patch, launcher, prepare_nccl=None)
    launcher.EagerLauncher("cuda", "auto").launch(lambda backend: backend.target())
    print(json.dumps(events))
