"""Each kind of device's traits and overhead, and the hardware that `plan --target` knows by name."""

from typing import Literal

import torch

from dualtrain.backends.protocol import Target, Traits
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Precision

Requested = Literal["auto", Precision]

# Count, compute capability, and the card's memory less about 1 GB for CUDA's context and libraries.
_GPUS = {
    "p100": (1, 6, 16.0e9),
    "t4": (1, 7, 14.8e9),
    "2xt4": (2, 7, 14.8e9),
    "v100": (1, 7, 15.9e9),
    "l4": (1, 8, 22.6e9),
    "a100": (1, 8, 41.2e9),
    "a100-80gb": (1, 8, 83.5e9),
    "h100": (1, 9, 83.5e9),
}
# Replicas, and each one's memory less what the runtime keeps.
_TPUS = {
    "tpu-v3-8": (8, 16.0e9),
    "tpu-v5e-1": (1, 16.0e9),
    "tpu-v5e-8": (8, 16.0e9),
    "tpu-v6e-1": (1, 32.0e9),
    "tpu-v6e-8": (8, 32.0e9),
}
TARGET_NAMES = (*_GPUS, *_TPUS)


def cpu_traits(precision: Requested) -> Traits:
    precision = "fp32" if precision == "auto" else precision
    fused = {"fused": True}
    return Traits(precision, channels_last=True, sparse_resampling=True, optimizer_options=fused, compiles=True)


def cuda_traits(precision: Requested, capability: int) -> Traits:
    if precision == "auto":
        precision = "bf16" if capability >= 8 else "fp16"  # Older cards only emulate bf16.
    tensor_cores = capability >= 7 and precision != "fp32"
    return Traits(
        precision,
        channels_last=tensor_cores,
        resample_dtype=torch.float16 if tensor_cores else torch.float32,
        sparse_resampling=True,
        optimizer_options={"fused": True},
        sync_batch_norm_kernels=True,
        wide_norms=precision != "fp32",
        compiles=capability >= 7,
        gpu=True,
    )


def xla_traits(precision: Precision) -> Traits:
    return Traits(
        precision,
        lazy=True,
        optimizer_options={"capturable": True},  # Keeps step counters on the device, where a mask reaches.
        biased_norm_variance=True,
        frozen_norm_backward=False,
        fused_attention=False,
    )


def cpu_target(traits: Traits, replicas: int, ram_bytes: int) -> Target:
    # Here only live tensors count. Half of the RAM is left to the process, the loader and fragmentation.
    return Target("cpu", replicas, ram_bytes // 2, traits, flops_per_byte=10, shares_host_memory=True)


def cuda_target(name: str, traits: Traits, replicas: int, capacity_bytes: int) -> Target:
    return Target(name, replicas, capacity_bytes, traits, overhead_share=0.03, overhead_bytes=185_000_000)


def xla_target(name: str, traits: Traits, replicas: int, capacity_bytes: int) -> Target:
    return Target(name, replicas, capacity_bytes, traits, overhead_share=0.5, overhead_bytes=30_000_000)


def named_target(name: str, precision: Requested) -> Target:
    key = name.lower()
    if key in _GPUS:
        replicas, capability, capacity = _GPUS[key]
        return cuda_target(key, cuda_traits(precision, capability), replicas, int(capacity))
    if key not in _TPUS:
        raise UserError(f"--target {name} is unknown: use one of {', '.join(TARGET_NAMES)}.")
    if precision == "fp16":
        raise UserError(f"hardware.precision is fp16, which {key} lacks: use bf16 or fp32.")
    replicas, capacity = _TPUS[key]
    return xla_target(key, xla_traits("bf16" if precision == "auto" else precision), replicas, int(capacity))
