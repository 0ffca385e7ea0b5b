"""The speed at which a card would run kernels that each reach its peak bandwidth or arithmetic."""

from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.traffic.kernels import Kernel
from benchmarks.traffic.passes import phase_model_of, plain_kernels
from dualtrain.backends.targets import named_target


@dataclass(frozen=True)
class Card:
    bytes_per_second: float
    matrix_flops: float
    plain_flops: float

    def seconds(self, kernels: Iterable[Kernel]) -> float:
        return sum(
            max(
                kernel.moved_bytes / self.bytes_per_second,
                kernel.matrix_flops / self.matrix_flops + kernel.plain_flops / self.plain_flops,
            )
            for kernel in kernels
        )


CARDS = {
    "T4": Card(0.32e12, 65e12, 8.1e12),
    "L4": Card(0.30e12, 121e12, 30.3e12),
    "A100": Card(1.555e12, 312e12, 19.5e12),
    "H100": Card(3.35e12, 989e12, 67e12),
}
"""The maker's peaks, with dense 16-bit matrices. The A100 has 40 GB, and the H100 is the SXM card."""


def limit_images_per_second(model: str, size: int, micro_batch: int, precision: str, card: Card) -> float:
    """As if only convolutions and matrix products took time, and all else were fused into them."""
    kernels = plain_kernels(phase_model_of(model, size, micro_batch), named_target("h100", precision))
    return micro_batch / card.seconds(kernel for kernel in kernels if kernel.is_product and kernel.part == "model")
