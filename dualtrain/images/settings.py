"""`pack`'s settings for each image. They are stored with the shards and the run, so that `predict` repeats them."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

from dualtrain.errors import UserError
from dualtrain.images.dropped import Dropped
from dualtrain.images.formats import SLIDE_EXTENSIONS
from dualtrain.images.instruments import Bands, Tiling
from dualtrain.images.masks import Masking
from dualtrain.images.roi import Roi


@dataclass(frozen=True)
class Packing:
    """What is done to every image on its way into a shard."""

    size: tuple[int, int] | None = None
    """The box (height, width) that an image is fitted into. It keeps its aspect and never grows."""
    format: Literal["jpeg", "png"] | None = None
    """None leaves JPEG and PNG files that need no change, and makes the rest JPEG, or PNG for 16 bits or `lossless`."""
    quality: int = 90
    roi: Roi | None = None
    bits: Literal[8, 16] | None = None
    """8 scales deeper grey images down. Otherwise they keep 16 bits, unless the format is JPEG."""
    bands: Bands | None = None
    frames: bool = False
    """All of a file's frames are kept, as one sample."""
    series: bool = False
    """DICOM files are put in their anatomical order."""
    tiling: Tiling | None = None
    lossless: bool = False
    """A file that must be encoded anew becomes a PNG, unless it was in a lossy format."""
    display_levels: bool = False
    """Grey TIFF frames run from black to white over their type's range, as a single picture does."""
    refuses: tuple[Dropped, ...] = ()
    """A file that would lose any of these is unreadable."""
    photographs: bool = False
    """Most files are photographs, so `lossless` does not hold for the odd PNG, GIF or WebP among them."""
    masking: Masking | None = None
    """What the masks mean, if each image is stored with one."""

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
        bands, roi = self.bands, self.roi
        for clash, fault in (
            (
                self.masking and (roi or self.frames or self.series or self.tiling),
                "--masks pairs whole images with masks, and takes none of --roi, --frames, --series and --mpp",
            ),
            (bands and self.format == "jpeg", "Channels that are data are stored without loss: drop --format jpeg"),
            (bands and self.format and bands.stored > 4, "A PNG holds up to 4 channels: drop --format"),
            (bands and roi and roi.run, "--roi-run finds regions in photographs: choose another --roi option"),
            (self.frames and roi and roi.patches, "--frames and --patches each make a sample of a file: give one"),
            (
                self.tiling and (self.size or roi or bands or self.frames or self.series),
                "--mpp cuts a slide into tiles, and takes none of --size, --channels, --frames, --series and --roi",
            ),
        ):
            if clash:
                raise UserError(f"{fault}.")

    @property
    def is_shallow(self) -> bool:
        """Whether the options ask for 8 bits."""
        return self.format == "jpeg" or self.bits == 8

    @property
    def keeps_inks(self) -> bool:
        """Whether CMYK stays four channels. Beside grey or RGB images, it becomes RGB."""
        return self.bands is not None and self.bands.alpha is None and self.bands.count != 3

    @property
    def makes_bags(self) -> bool:
        """Whether a file gives any number of images."""
        return self.frames or self.tiling is not None

    @property
    def splits_files(self) -> bool:
        """Whether a file may give several images: frames, tiles or patches."""
        return self.makes_bags or bool(self.roi and (self.roi.patches or 1) > 1)

    @property
    def extensions(self) -> tuple[str, ...]:
        """The extensions of the files that are meant, in a folder that also holds previews."""
        return (*SLIDE_EXTENSIONS, ".tif", ".tiff", ".dcm") if self.tiling else ()

    @property
    def levels_mean(self) -> str:
        """Shards can stand for each other only if this is equal."""
        if self.tiling:
            return f"--mpp={self.tiling.mpp!r}"
        return self.bands.options if self.bands else "no --channels or --mpp"

    def to_json(self) -> dict[str, Any]:
        plain = {"size": self.size and list(self.size), "format": self.format, "quality": self.quality}
        roi = self.roi and {
            name: value for name, value in asdict(self.roi).items() if (name, value) != ("pieces", "largest")
        }
        given: dict[str, Any] = {"roi": roi, "bits": self.bits, "frames": self.frames, "series": self.series}
        bands = self.bands and {
            name: value for name, value in asdict(self.bands).items() if value or name not in ("alpha", "rescaled")
        }
        given |= {"bands": bands, "tiling": self.tiling and asdict(self.tiling)}
        given |= {"lossless": self.lossless, "display_levels": self.display_levels, "refuses": self.refuses}
        given |= {"photographs": self.photographs, "masking": self.masking and asdict(self.masking)}
        return plain | {name: value for name, value in json.loads(json.dumps(given)).items() if value}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Packing":
        size = None if saved["size"] is None else tuple(saved["size"])
        roi = Roi(**{"pieces": "largest"} | saved["roi"]) if "roi" in saved else None
        plain = ("bits", "frames", "series", "lossless", "display_levels", "photographs")
        later: dict[str, Any] = {name: saved[name] for name in plain if name in saved}
        later["refuses"] = tuple(saved.get("refuses", ()))
        later |= {name: kind(**saved[name]) for name, kind in (("bands", Bands), ("tiling", Tiling)) if name in saved}
        later["masking"] = Masking.from_json(saved["masking"]) if "masking" in saved else None
        return cls(size, saved["format"], saved["quality"], roi, **later)
