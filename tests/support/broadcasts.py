"""An entry module: XLA replicas broadcast tensors whose uploads are still under way, and print what arrived."""

import torch

from dualtrain.backends.exchange import gather_json
from dualtrain.backends.xla.launcher import XlaLauncher


def _broadcast_often(backend):
    arrived = set()
    for _ in range(40):
        sources = [torch.full((size,), backend.rank + 5.0) for size in (8, 2**22, 2**22, 8)]
        tensors = [source.to(backend.device) for source in sources]
        backend.broadcast(tensors)
        arrived.add(tensors[-1].cpu().mean().item())
    return gather_json(backend, sorted(arrived))


if __name__ == "__main__":
    print(XlaLauncher("fp32").launch(_broadcast_often))
