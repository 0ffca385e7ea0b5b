"""A DICOM file's first frame, as a viewer shows it. Importing this needs the `dicom` extra."""

import io
from typing import BinaryIO

import numpy as np
from pydicom import Dataset, dcmread

from dualtrain.images.dicom_codecs import decode_first_frame
from dualtrain.images.dicom_levels import shown_colours, shown_greys
from dualtrain.images.shapes import UnreadableImage

_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def read_header(file: BinaryIO) -> tuple[int, int, int, int]:
    """The height, width, channels and bits of what `read_frame` gives."""
    return _shape(dcmread(file, stop_before_pixels=True, force=True))


def read_frame(data: bytes) -> np.ndarray:
    """[height, width] as uint8 or uint16, or [height, width, 3] as uint8."""
    dataset = dcmread(io.BytesIO(data), force=True)
    if not any(keyword in dataset for keyword in _PIXEL_KEYWORDS):
        raise UnreadableImage("a DICOM file whose pixel data is missing or cut short")
    _, _, channels, bits = _shape(dataset)
    stored = decode_first_frame(dataset)
    return shown_greys(stored, dataset, bits) if channels == 1 else shown_colours(stored, dataset)


def _shape(dataset: Dataset) -> tuple[int, int, int, int]:
    if not (dataset.get("Rows") and dataset.get("Columns")):
        raise UnreadableImage("a DICOM file that holds no image, or is cut short")
    if not dataset.file_meta.get("TransferSyntaxUID"):
        raise UnreadableImage("a DICOM file that does not name its transfer syntax")
    if dataset.get("SamplesPerPixel", 1) != 1 or dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        return dataset.Rows, dataset.Columns, 3, 8
    return dataset.Rows, dataset.Columns, 1, 8 if (dataset.get("BitsStored") or dataset.BitsAllocated) <= 8 else 16
