"""As an entry module: run a line of Python, and print the GPU's precisions before, within and after fp32 work."""

import json
import sys

import torch

from dualtrain.backends.eager.tf32 import exact_as


def precisions():
    return [torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision]


if __name__ == "__main__":
    exec(sys.argv[1])
    before = precisions()
    with exact_as("fp32"):
        within = precisions()
    print(json.dumps([before, within, precisions()]))
