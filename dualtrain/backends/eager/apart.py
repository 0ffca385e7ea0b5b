"""A backend within the caller's own process, for work that needs no replicas."""

from typing import Literal

import torch

from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.eager.launcher import EagerLauncher
from dualtrain.backends.targets import cpu_traits
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Precision


def backend_apart(device: str | torch.device, precision: Literal["auto", Precision]) -> EagerBackend:
    """A backend for one device that joins no ranks, takes no signals, and leaves a model torch's own kernels."""
    try:
        place = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device)
    except (RuntimeError, TypeError):
        place = torch.device("meta")
    if place.type == "cpu":
        backend = EagerBackend(place, cpu_traits(precision), "the CPU", bool)
    elif place.type == "cuda" and (place.index or 0) < torch.cuda.device_count():
        from dualtrain.backends.eager.cuda import CudaBackend

        place = torch.device("cuda", torch.cuda.current_device() if place.index is None else place.index)
        backend = CudaBackend(place, precision, bool, None, EagerLauncher("cuda", precision, card=place.index))
    else:
        raise UserError(f"There is no device {device!r} here: use auto, cpu, or a GPU such as cuda:0.")
    backend.stand_apart()
    return backend
