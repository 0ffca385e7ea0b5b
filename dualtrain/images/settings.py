"""`pack`'s settings for each image. They are stored with the shards and the run, so that `predict` repeats them."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from dualtrain.errors import UserError
from dualtrain.images.roi import Roi


@dataclass(frozen=True)
class Packing:
    """What is done to every image on its way into a shard."""

    size: tuple[int, int] | None = None
    """The box (height, width) that an image is fitted into. It keeps its aspect and never grows."""
    format: Literal["jpeg", "png"] | None = None
    """None leaves JPEG and PNG files that need no change, and makes the rest JPEG, or PNG for 16 bits."""
    quality: int = 90
    roi: Roi | None = None
    bits: Literal[8, 16] | None = None
    """8 scales deeper grey images down. Otherwise they keep 16 bits, unless the format is JPEG."""

    def __post_init__(self) -> None:
        if self.size is not None and not (
            len(self.size) == 2 and all(type(side) is int and side > 0 for side in self.size)
        ):
            raise UserError(f"--size {self.size} is not a size: give pixels above 0, as in 1024 or 768x512.")
        if self.format not in (None, "jpeg", "png"):
            raise UserError(f"--format {self.format} is not a format of shards: use jpeg or png.")
        if type(self.quality) is not int or not 1 <= self.quality <= 100:
            raise UserError(f"--quality {self.quality} is not a JPEG quality: use 1 to 100.")
        if self.bits not in (None, 8, 16):
            raise UserError(f"--bits {self.bits} is not a depth of shards: use 8 or 16.")
        if self.bits == 16 and self.format == "jpeg":
            raise UserError("--format jpeg holds 8 bits, not --bits 16: use --format png.")

    def to_json(self) -> dict[str, Any]:
        plain = {"size": self.size and list(self.size), "format": self.format, "quality": self.quality}
        roi = self.roi and {
            name: value for name, value in asdict(self.roi).items() if (name, value) != ("pieces", "largest")
        }
        return plain | ({"roi": roi} if roi else {}) | ({"bits": self.bits} if self.bits else {})

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Packing":
        size = None if saved["size"] is None else tuple(saved["size"])
        roi = Roi(**{"pieces": "largest"} | saved["roi"]) if "roi" in saved else None
        return cls(size, saved["format"], saved["quality"], roi, saved.get("bits"))
