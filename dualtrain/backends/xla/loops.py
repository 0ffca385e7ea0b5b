"""`Scan` as one of XLA's own loops. Unrolled, the 256 steps of a GRU take many minutes to compile."""

import threading

from torch import Tensor, nn

from dualtrain.layers.scan import Scan, Step, Tensors

_TRACING = threading.Lock()
"""Replicas may be threads, and torch's tracing of a step has global state."""


def keep_loops_rolled(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Scan):
            vars(module)["loop"] = _while_loop


def _while_loop(step: Step, carried: Tensors, inputs: Tensors) -> tuple[Tensors, Tensor]:
    from torch_xla.experimental.scan import scan

    with _TRACING:
        return scan(step, carried, inputs)
