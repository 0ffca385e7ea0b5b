"""Random bits on the device, in 32-bit integer arithmetic, which is the same on every one."""

from collections.abc import Sequence

import torch
from torch import Tensor

KEYS = 2**24  # What float32 holds exactly.


def hashed(shape: Sequence[int], key: Tensor) -> Tensor:
    """24 bits for each element. `key` is int32, and broadcasts against the shape."""
    # Axis by axis, since XLA would hold one long range as a constant of the whole size.
    bits = torch.zeros((), dtype=torch.int32, device=key.device)
    for size in shape:
        bits = bits[..., None] * size + torch.arange(size, dtype=torch.int32, device=key.device)
    for multiplier in (0x7FEB352D, 0x31848BAB, 0x2C1B3C6D):
        bits = ((bits + key) * multiplier) & 0x7FFFFFFF  # XLA shifts by dividing, which differs below 0.
        bits = bits ^ (bits >> 15)
    return bits & (KEYS - 1)
