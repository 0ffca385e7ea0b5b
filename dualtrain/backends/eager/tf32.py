"""Keeping fp32 work on a GPU out of TF32, whichever of torch's two interfaces the caller has used."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dualtrain.recipe.schema import Precision


@contextmanager
def exact_as(precision: Precision) -> Iterator[None]:
    """In fp32, convolutions and matrix products forgo TF32. The caller's settings come back afterwards."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    with ExitStack() as restore:
        if precision == "fp32":
            _forgo_tf32(cudnn, getattr(cudnn, "conv", None), restore)  # torch 2.8 has no `conv`.
            _forgo_tf32(matmul, matmul, restore)
        yield


def _forgo_tf32(older: Any, newer: Any, restore: ExitStack) -> None:
    """torch refuses to read `allow_tf32` once it disagrees with `fp32_precision`, and its own compiler reads it.

    So the older setting is changed while it can be read, and the newer one only if that is not enough.
    """
    if _allows_tf32(older):
        restore.callback(setattr, older, "allow_tf32", True)
        older.allow_tf32 = False
    if getattr(newer, "fp32_precision", None) == "tf32":
        restore.callback(setattr, newer, "fp32_precision", "tf32")
        newer.fp32_precision = "ieee"


def _allows_tf32(owner: Any) -> bool:
    try:
        return owner.allow_tf32
    except RuntimeError:
        return False
