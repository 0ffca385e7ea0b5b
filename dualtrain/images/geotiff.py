"""What GDAL makes of a TIFF's numbers: its no-data value, each band's scale and offset, and its mask."""

import io
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile

from dualtrain.images.files import File, beside

_NO_DATA_TAG, _METADATA_TAG = 42113, 42112
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Calibration:
    no_data: tuple[float | None, ...]
    """For each band."""
    rescale: tuple[tuple[float, float], ...]
    """Each band's scale and offset. It is empty if they change nothing."""
    mask_file: File | None

    @classmethod
    def of(cls, page: Any, file: File) -> "Calibration":
        """Read a page's tags, and NAME.aux.xml beside the file, which GDAL lets override them."""
        count = page.samplesperpixel
        found: dict[str, list[Any]] = {"scale": [1.0] * count, "offset": [0.0] * count}
        found["nodatavalue"] = [_number(page.tags.valueof(_NO_DATA_TAG))] * count
        items = [
            (item.get("role", ""), _number(item.get("sample")), item.text)
            for item in _elements(page.tags.valueof(_METADATA_TAG), "Item")
        ]
        if sidecar := beside(file, f"{file.name}.aux.xml"):
            for band in _elements(sidecar.read_bytes(), "PAMRasterBand"):
                items += [(each.tag, (_number(band.get("band")) or 0) - 1, each.text) for each in band]
        for role, sample, text in items:
            if role.lower() in found and sample in range(count) and (value := _number(text)) is not None:
                found[role.lower()][int(sample or 0)] = value
        rescale = tuple(zip(found["scale"], found["offset"], strict=True))
        changes = any(pair != (1, 0) for pair in rescale)
        return cls(tuple(found["nodatavalue"]), rescale if changes else (), beside(file, f"{file.name}.msk"))

    def valid(self, page: Any) -> np.ndarray | None:
        """The mask as [height, width, 1 or bands], from the TIFF itself or from NAME.msk."""
        if (own := mask_page(page)) is not None:
            return np.atleast_3d(own.asarray(maxworkers=1) != 0)
        if self.mask_file is None:
            return None
        with TiffFile(io.BytesIO(self.mask_file.read_bytes())) as tiff:
            planes = tiff.pages.first.asarray(squeeze=False, maxworkers=1)[:, 0]
        return planes.transpose(1, 2, 0, 3).reshape(*planes.shape[1:3], -1) != 0

    def missing(self, stack: np.ndarray) -> np.ndarray | None:
        """A mask of where [..., bands] holds the no-data value."""
        if all(value is None for value in self.no_data):
            return None
        if len(set(self.no_data)) == 1:
            return _equals(stack, self.no_data[0])
        return np.stack(
            [_equals(stack[..., at], self.no_data[at % len(self.no_data)]) for at in range(stack.shape[3])], 3
        )

    def rescaled(self, stack: np.ndarray) -> np.ndarray:
        if not self.rescale:
            return stack
        scales, offsets = (np.resize(each, stack.shape[3]) for each in np.array(self.rescale).T)
        return stack * scales + offsets


def mask_page(page: Any) -> Any:
    """GDAL writes it after the image, or after the image's overviews."""
    size = page.imagelength, page.imagewidth
    for index in range(page.index + 1, len(page.parent.pages)):
        other = page.parent.pages.get(index)
        if other.is_mask and (other.imagelength, other.imagewidth) == size:
            return other
        if not (other.is_mask or other.is_reduced):
            break
    return None


def _equals(values: np.ndarray, mark: float | None) -> np.ndarray:
    if mark is None or values.dtype.kind != "f":
        return values == mark if mark is not None else np.zeros(values.shape, bool)
    if values.itemsize == 4 and np.isclose(abs(mark), float(_FLOAT32.max), rtol=1e-5):
        # Programs print the largest float with too few digits.
        return values * np.float32(np.sign(mark)) >= np.float32(0.99999) * _FLOAT32.max
    with np.errstate(over="ignore", invalid="ignore"):
        # GDAL allows for two roundings of a float32.
        return np.isclose(values, values.dtype.type(mark), rtol=4 * float(_FLOAT32.eps), atol=0)


def _number(text: object) -> float | None:
    with suppress(ValueError):
        return float(str(text).replace(",", "."))
    return None


def _elements(xml: str | bytes | None, tag: str) -> list[ElementTree.Element]:
    with suppress(ElementTree.ParseError):
        return list(ElementTree.fromstring(xml).iter(tag)) if xml else []
    return []
