"""The micro-batches into which a global batch can be cut without changing the result."""

from dataclasses import dataclass

from dualtrain.backends.protocol import Backend
from dualtrain.errors import UserError
from dualtrain.layers.norm import Grouping


@dataclass(frozen=True)
class Layout:
    batch_size: int
    replicas: int
    norm_batch: int | None
    """None for a model that uses no batch statistics."""
    paired: bool = False
    """Samples 2i and 2i + 1 are mixed, and so share a micro-batch."""
    whole: bool = False
    """The model's own code mixes samples, so a micro-batch is exactly one group of `norm_batch`."""

    def __post_init__(self) -> None:
        if self.batch_size % self.replicas:
            lower = self.batch_size - self.batch_size % self.replicas
            sizes = " or ".join(str(size) for size in (lower, lower + self.replicas) if size)
            raise UserError(
                f"train.batch_size {self.batch_size} can't be shared equally by {self.replicas} replicas: use {sizes}."
            )

    def micro_batches(self, requested: int | str = "auto") -> list[int]:
        """The possible sizes in ascending order, or just the requested one."""
        share = self.batch_size // self.replicas
        if self.whole and self.norm_batch and (share % self.norm_batch or requested not in ("auto", self.norm_batch)):
            size = share if isinstance(requested, str) else requested
            raise UserError(
                "The model's own code mixes the samples of a pass, or depends on their number, so each pass must take "
                f"exactly train.norm_batch {self.norm_batch} of them. With {self.replicas} replica(s) and "
                f"hardware.micro_batch {requested} it would take {size}: set train.norm_batch={size}."
            )
        possible = [size for size in range(1, share + 1) if share % size == 0 and self._honours_norm(size)]
        possible = [size for size in possible if size % 2 == 0 or not self.paired]
        if not possible:
            norm = f" in groups of train.norm_batch {self.norm_batch}" if self.norm_batch else ""
            pairs = ", in the pairs that mixup and CutMix need" if self.paired else ""
            raise UserError(
                f"{self.replicas} replica(s) can't share train.batch_size {self.batch_size}{norm}{pairs}: change it."
            )
        if isinstance(requested, str):
            return possible
        if requested not in possible:
            norm = f" and train.norm_batch {self.norm_batch}" if self.norm_batch else ""
            raise UserError(
                f"hardware.micro_batch {requested} does not suit train.batch_size {self.batch_size}{norm} on "
                f"{self.replicas} replica(s): use {' or '.join(map(str, possible))}."
            )
        return [requested]

    def grouping(self, micro_batch: int, backend: Backend) -> Grouping:
        if self.norm_batch is None:
            return Grouping()
        if micro_batch >= self.norm_batch:
            return Grouping(groups=micro_batch // self.norm_batch)
        return Grouping(across=backend.group(self.norm_batch // micro_batch))

    def _honours_norm(self, size: int) -> bool:
        if self.whole:
            return size == self.norm_batch
        if self.norm_batch is None or size % self.norm_batch == 0:
            return True
        return self.norm_batch % size == 0 and self.replicas % (self.norm_batch // size) == 0
