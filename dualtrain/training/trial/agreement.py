"""Whether two passes differ by rounding alone.

No fixed tolerance serves, since a ReLU that rounding flips moves a gradient far more than a smooth activation does. So
the plain pass is run again with its weights nudged by about one rounding, which shows how far each result may move.
"""

import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from dualtrain.errors import RunError
from dualtrain.recipe.schema import Precision

Results = dict[str, Tensor]
"""The loss, the batch statistics, samples of what passes between blocks, and each trained parameter's gradient."""

NUDGES = {"bf16": 2.0**-9, "fp16": 2.0**-12, "fp32": 2.0**-15}
"""Half a unit in the last place. In fp32 that would flip a ReLU too seldom to show what a flip does."""
_MARGIN = 3
_FLOORS = {"bf16": 2.0**-5, "fp16": 2.0**-7, "fp32": 2.0**-10}
"""As shares of a result, for the rounding that no weight has a part in."""
_BLIND = 0.75
"""A tolerance above this share would let nearly any gradient pass."""


@dataclass(frozen=True)
class Reference:
    results: Results
    allowed: dict[str, float]
    """The distance from each."""

    @classmethod
    def of(cls, results: Results, nudged: list[Results], precision: Precision) -> "Reference":
        """A result that overflows even in the plain pass is left out."""
        finite = {
            name: tensor
            for name, tensor in results.items()
            if all(each[name].isfinite().all() for each in (results, *nudged))
        }
        if 2 * len(finite) <= len(results):
            raise RunError("its results are not finite")
        results = finite
        sizes = {name: _length(tensor) for name, tensor in results.items()}
        moved = {name: max(_length(other[name] - results[name]) for other in nudged) for name in results}
        # A result of few numbers may happen to move little, so none is held to less than the typical share.
        typical = statistics.median([moved[name] / size for name, size in sizes.items() if size] or [0])
        if _MARGIN * typical > _BLIND:
            raise RunError(f"rounding alone moves its gradients by {typical:.0%}, so no comparison would mean anything")
        allowed = {
            name: _MARGIN * max(moved[name], typical * size) + _FLOORS[precision] * size for name, size in sizes.items()
        }
        return cls(results, allowed)

    def disagreement(self, results: Results) -> str | None:
        for name, expected in self.results.items():
            distance = _length(results.get(name, 0) - expected)
            if not distance <= self.allowed[name]:
                return f"{name} is off by {distance:.2g}, where rounding explains {self.allowed[name]:.2g}"
        return None


def _length(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
