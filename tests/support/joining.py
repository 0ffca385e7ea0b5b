"""A norm across replicas that are threads, beside torch's own BatchNorm on the whole batch."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F

EPS, REPLICAS = 1e-3, 2


class ThreadGroup:
    size = REPLICAS

    def __init__(self, rank, device, parts, barrier):
        self.slot = torch.arange(REPLICAS, device=device) == rank
        self._rank, self._parts, self._barrier = rank, parts, barrier

    def sum(self, tensor):
        self._parts[self._rank] = tensor
        self._barrier.wait()
        total = sum(self._parts)
        self._barrier.wait()
        return total


def assert_joined_equals_whole(joined, shape, layout, dtype, affine, device="cpu"):
    random = torch.Generator().manual_seed(0)
    x, upstream = (torch.randn(shape, generator=random).to(device, dtype, memory_format=layout) for _ in range(2))
    x[: len(x) // 2] += 3  # So that the replicas' own means differ.
    weight, bias = (torch.randn(shape[1], generator=random).to(device) for _ in range(2))
    parts, barrier = [None] * REPLICAS, threading.Barrier(REPLICAS, timeout=60)

    def gradients(output, leaves, upstream):
        with torch.autograd.set_multithreading_enabled(False):  # A GPU has one thread for all backward passes.
            return torch.autograd.grad(output, leaves if affine else leaves[:1], upstream)

    def replica(rank):
        leaves = [tensor.clone().requires_grad_() for tensor in (x.chunk(REPLICAS)[rank], weight, bias)]
        arguments = leaves if affine else (leaves[0], None, None)
        output, *moments = joined.apply(*arguments, EPS, ThreadGroup(rank, device, parts, barrier))
        return output, *moments, *gradients(output, leaves, upstream.chunk(REPLICAS)[rank].contiguous())

    with ThreadPoolExecutor(REPLICAS) as pool:
        outputs, means, variances, of_x, *of_parameters = zip(*pool.map(replica, range(REPLICAS)), strict=True)
    leaves = [tensor.double().requires_grad_() for tensor in (x, weight, bias)]
    mean, variance = (torch.zeros(shape[1], dtype=torch.float64, device=device) for _ in range(2))
    whole = F.batch_norm(leaves[0], mean, variance, *(leaves[1:] if affine else (None, None)), True, 1.0, EPS)
    expected = [whole, mean, variance, *gradients(whole, leaves, upstream.double())]
    found = [torch.cat(outputs), means[1], variances[1], torch.cat(of_x), *map(sum, of_parameters)]
    assert outputs[0].dtype == of_x[0].dtype == dtype
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= max(1e-5, torch.finfo(dtype).eps) * other.norm()


CASES = [
    ((4, 8, 5, 3), torch.channels_last, torch.bfloat16, True),
    ((4, 8, 5, 3), torch.channels_last, torch.float16, True),
    ((4, 8, 5, 3), torch.contiguous_format, torch.float32, True),
    ((4, 8, 5, 3), torch.channels_last, torch.float32, False),
    ((6, 8, 1, 1), torch.channels_last, torch.float32, True),
    ((6, 8), torch.contiguous_format, torch.float32, True),
]
