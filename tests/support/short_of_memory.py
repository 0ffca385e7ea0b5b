"""An entry module whose rank 1 runs out of memory in its fourth real pass."""

import itertools
import os

import torch

from dualtrain.cli.main import main
from tests.support.network import TinyNormNet

_passes = itertools.count(1)


def _fail(module, inputs):
    is_real = isinstance(module, TinyNormNet) and type(inputs[0]) is torch.Tensor and not inputs[0].is_meta
    if is_real and os.environ["RANK"] == "1" and next(_passes) == 4:
        raise torch.OutOfMemoryError("injected")


if __name__ == "__main__":
    torch.nn.modules.module.register_module_forward_pre_hook(_fail)
    main()
