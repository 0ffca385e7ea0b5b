"""One source file to the images that stand for it in a shard."""

from dataclasses import dataclass

from dualtrain.data.images import PackedImage, Packing, pack_image
from dualtrain.data.packing.samples import Samples


@dataclass(frozen=True)
class PackedSample:
    images: list[PackedImage]
    """One, or its patches from the best down."""
    whole: bool = False
    """A region was looked for, and none was found."""


class Cutter:
    """Checks what it can of the settings at once. It is safe to call from many threads."""

    def __init__(self, samples: Samples, packing: Packing) -> None:
        self._samples, self.packing = samples, packing
        """As it is to be stored."""

    def __call__(self, index: int) -> PackedSample:
        """Raises UnreadableImage for a file that does not decode whole, and OSError for a failed read."""
        return PackedSample([pack_image(self._samples.path(index), self.packing)])
