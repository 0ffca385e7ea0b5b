"""What a file's header says of its pixels. From the headers of a whole source, `survey.py` chooses how to pack it."""

import json
from dataclasses import asdict, dataclass, replace


@dataclass(frozen=True)
class Header:
    channels: int = 3
    """Without an alpha channel."""
    frames: int = 1
    bits: int = 8
    has_fixed_range: bool = True
    """Whether its values are unsigned, with at most 16 bits."""
    has_alpha: bool = False
    is_lossy: bool = False
    is_everyday: bool = False
    """Whether it is in a format of cameras and the web: JPEG, PNG, GIF, WebP or AVIF."""
    has_further_channels: bool = False
    """Whether some of its channels are no part of the picture that a viewer shows."""
    has_spare_sample: bool = False
    """Whether it is an RGB TIFF with a fourth sample of no stated meaning, which may be a band or padding."""
    has_unnamed_planes: bool = False
    """Whether what is counted as its channels may as well be frames."""
    needs_display_levels: bool = False
    """Whether it is a grey TIFF in which white is zero, or whose depth is not one of the usual."""
    has_other_pages: bool = False
    """Whether it holds further images of another size or type, which are no previews."""
    has_no_data: bool = False
    """Whether some pixels are marked as invalid, and would otherwise pass for values."""
    rescale: tuple[tuple[float, float], ...] = ()
    """A GeoTIFF's scale and offset for each band, if it has any."""
    is_quantitative: bool = False
    """Whether it is a slice of a scan, whose values must be compared with those of other slices."""
    has_whole_hounsfield_units: bool = False
    window: str | None = None
    """Equal for two DICOMs that show equal values alike. None where each is stretched over its own range."""
    is_slide: bool = False
    whole: str = ""
    """Equal for the files of a folder that hold one slide or one OME image together."""
    is_out_of_reach: bool = False
    """Whether it is part of an OME-TIFF whose other files can't be looked for from where it is read."""
    rank: int = 0
    """Of those files, the one with the highest rank stands for all."""

    def as_frames(self) -> "Header":
        """A copy in which the unnamed planes are frames."""
        if not self.has_unnamed_planes:
            return self
        return replace(self, channels=1, frames=self.channels, has_further_channels=False, has_unnamed_planes=False)

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> "Header":
        fields = json.loads(text)
        return cls(**fields | {"rescale": tuple(map(tuple, fields["rescale"]))})

    @property
    def has_deep_colour(self) -> bool:
        return self.channels + self.has_alpha > 1 and self.bits > 8

    @property
    def is_picture(self) -> bool:
        """Whether a grey image of 16 bits, or an RGB image of 8, holds the meaning of each of its frames."""
        plain = self.has_fixed_range and not (self.has_no_data or self.rescale or self.is_quantitative)
        return plain and self.channels in (1, 3) and not (self.has_deep_colour or self.has_further_channels)


PHOTOGRAPH = Header(is_lossy=True, is_everyday=True)
