"""A DICOM file's frames, as a viewer shows them or as measurements. Importing this needs the `dicom` extra."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
from pydicom import Dataset, dcmread, uid

from dualtrain.images.dicom_codecs import decode_frame_at
from dualtrain.images.dicom_levels import has_own_transforms, measured, shown_colours, shown_greys
from dualtrain.images.dropped import Dropped
from dualtrain.images.formats import DICOM_PREAMBLE_BYTES, check_pixel_limit
from dualtrain.images.shapes import UnreadableImage

_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def read_header(file: IO[bytes]) -> tuple[int, int, int, int]:
    """The height, width, channels and bits of what `read_frame` gives."""
    return _shape(_read(file, stop_before_pixels=True))


def read_frame(data: bytes) -> np.ndarray:
    """[height, width] as uint8 or uint16, or [height, width, 3] as uint8."""
    dataset = _with_pixels(data)
    _, _, channels, bits = _shape(dataset)
    stored = decode_frame_at(dataset, 0)
    return shown_greys(stored, dataset, bits) if channels == 1 else shown_colours(stored, dataset)


def lost(file: IO[bytes]) -> Iterator[Dropped]:
    """What `read_frame` leaves out."""
    dataset = _read(file, stop_before_pixels=True)
    if _frame_count(dataset) > 1:
        yield "frames"
    if dataset.get("SamplesPerPixel", 1) > 1 and dataset.BitsStored > 8:
        yield "colour"


def read_frames(data: bytes, every: bool, as_measured: bool, deep_colour: bool, dropped: set[Dropped]) -> np.ndarray:
    """[frames, height, width, channels]: the first, or `every` one in anatomical order."""
    dataset = _with_pixels(data)
    (height, width, channels, bits), count = _shape(dataset), _frame_count(dataset)
    if count > 1 and not every:
        dropped.add("frames")
    order = _frame_order(dataset) if every else [0]
    check_pixel_limit(height * len(order), width)
    stored = [decode_frame_at(dataset, index) for index in order]
    if channels == 3:
        keeps = deep_colour and dataset.get("SamplesPerPixel") == 3
        return np.stack([each if keeps else shown_colours(each, dataset) for each in stored])
    if as_measured:
        frames = [measured(each, dataset, index).astype(np.float32) for each, index in zip(stored, order, strict=True)]
    elif has_own_transforms(dataset):
        frames = [shown_greys(each, dataset, bits, index) for each, index in zip(stored, order, strict=True)]
    else:  # Together, so that a range which follows from the values is the same for all.
        return shown_greys(np.stack(stored), dataset, bits)[..., None]
    return np.stack(frames)[..., None]


@dataclass(frozen=True)
class Slice:
    study: str
    series: str
    depth: float | None
    """Along the normal of its plane, in millimetres."""
    number: int | None


def read_slice(file: IO[bytes]) -> Slice:
    dataset = _read(file, stop_before_pixels=True)
    number, series = dataset.get("InstanceNumber"), str(dataset.get("SeriesInstanceUID") or "")
    depth = _depth(dataset.get("ImagePositionPatient"), dataset.get("ImageOrientationPatient"))
    return Slice(
        str(dataset.get("StudyInstanceUID") or ""), series, depth, None if number in (None, "") else int(number)
    )


def read_identity(file: IO[bytes]) -> tuple[str, str]:
    """The PatientID and the StudyInstanceUID, each blank if the header lacks it."""
    dataset = _read(file, stop_before_pixels=True)
    return str(dataset.get("PatientID") or "").strip(), str(dataset.get("StudyInstanceUID") or "").strip()


def _depth(position: list[float] | None, orientation: list[float] | None) -> float | None:
    """It grows towards the patient's left, back or head, whichever way the scanner went."""
    if not position:
        return None
    normal = np.cross(*np.reshape(np.array(orientation or [1, 0, 0, 0, 1, 0], float), (2, 3)))
    return float(np.array(position, float) @ normal * np.sign(normal[np.abs(normal).argmax()]))


def _frame_count(dataset: Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def _frame_order(dataset: Dataset) -> list[int]:
    """As they are stored, unless each gives its position."""

    def value(groups: list[Dataset], sequence: str, keyword: str) -> list[float] | None:
        return next((group.get(sequence)[0].get(keyword) for group in groups if group.get(sequence)), None)

    shared, own = (
        list(dataset.get("SharedFunctionalGroupsSequence") or ()),
        dataset.get("PerFrameFunctionalGroupsSequence"),
    )
    depths = [
        _depth(
            value([each], "PlanePositionSequence", "ImagePositionPatient"),
            value([each, *shared], "PlaneOrientationSequence", "ImageOrientationPatient"),
        )
        for each in own or ()
    ]
    placed = len(depths) == _frame_count(dataset) and None not in depths
    return np.argsort(np.array(depths), kind="stable").tolist() if placed else list(range(_frame_count(dataset)))


def _with_pixels(data: bytes) -> Dataset:
    dataset = _read(io.BytesIO(data))
    if not any(keyword in dataset for keyword in _PIXEL_KEYWORDS):
        raise UnreadableImage("a DICOM file whose pixel data is missing or cut short")
    return dataset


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
