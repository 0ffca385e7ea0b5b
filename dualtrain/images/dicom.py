"""A DICOM file's first frame, as a viewer shows it. Importing this needs the `dicom` extra."""

import io
from typing import IO

import numpy as np
from pydicom import Dataset, dcmread, uid

from dualtrain.images.dicom_codecs import decode_first_frame
from dualtrain.images.dicom_levels import shown_colours, shown_greys
from dualtrain.images.formats import DICOM_PREAMBLE_BYTES
from dualtrain.images.shapes import UnreadableImage

_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def read_header(file: IO[bytes]) -> tuple[int, int, int, int]:
    """The height, width, channels and bits of what `read_frame` gives."""
    return _shape(_read(file, stop_before_pixels=True))


def read_frame(data: bytes) -> np.ndarray:
    """[height, width] as uint8 or uint16, or [height, width, 3] as uint8."""
    dataset = _read(io.BytesIO(data))
    if not any(keyword in dataset for keyword in _PIXEL_KEYWORDS):
        raise UnreadableImage("a DICOM file whose pixel data is missing or cut short")
    _, _, channels, bits = _shape(dataset)
    stored = decode_first_frame(dataset)
    return shown_greys(stored, dataset, bits) if channels == 1 else shown_colours(stored, dataset)


def _read(file: IO[bytes], stop_before_pixels: bool = False) -> Dataset:
    """Old scanners and network captures leave out the preamble, and often the part that names the encoding."""
    marked = file.read(6) == b"DICM\2\0"
    file.seek(0)
    whole = io.BytesIO(bytes(DICOM_PREAMBLE_BYTES) + file.read()) if marked else file
    dataset = dcmread(whole, stop_before_pixels=stop_before_pixels, force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        if "PixelData" in dataset and dataset["PixelData"].is_undefined_length:
            raise UnreadableImage("a compressed DICOM file that does not name its transfer syntax")
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


def _shape(dataset: Dataset) -> tuple[int, int, int, int]:
    if not (dataset.get("Rows") and dataset.get("Columns")):
        raise UnreadableImage("a DICOM file that holds no image, or is cut short")
    if dataset.get("SamplesPerPixel", 1) != 1 or dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        return dataset.Rows, dataset.Columns, 3, 8
    return dataset.Rows, dataset.Columns, 1, 8 if (dataset.get("BitsStored") or dataset.BitsAllocated) <= 8 else 16
