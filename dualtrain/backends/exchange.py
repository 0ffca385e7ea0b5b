"""Small Python values between replicas, over any backend's `gather`."""

import json
from typing import Any

import numpy as np
import torch

from dualtrain.backends.protocol import Backend


def gather_json(backend: Backend, value: Any) -> list[Any]:
    """Every replica's value, in rank order."""
    text = json.dumps(value).encode()
    if backend.replicas == 1:
        return [json.loads(text)]
    longest = int(backend.gather(backend.constant([len(text)])).cpu().max())
    # Powers of two keep the number of shapes, and so of compiled graphs, small.
    padded = text.ljust(max(4096, 2 ** longest.bit_length()))
    words = torch.from_numpy(np.frombuffer(padded, np.int32).copy()).to(backend.device)
    return [json.loads(row.tobytes()) for row in backend.gather(words[None]).cpu().numpy()]
