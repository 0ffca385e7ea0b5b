"""A loop as a layer, so that a backend can run it in its own way."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Tensors = tuple[Tensor, ...]
Step = Callable[[Tensors, Tensors], tuple[Tensors, Tensor]]
"""From what is carried and one step's inputs to what is carried on and that step's output. It uses no other tensor."""


class Scan(nn.Module):
    """Runs a step for each place along the inputs' first axis, and returns what was last carried and all outputs."""

    def loop(self, step: Step, carried: Tensors, inputs: Tensors) -> tuple[Tensors, Tensor]:
        outputs = []
        for own in zip(*(each.unbind() for each in inputs), strict=True):
            carried, output = step(carried, own)
            outputs.append(output)
        return carried, torch.stack(outputs)
