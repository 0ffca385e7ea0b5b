"""A DICOM file's frames, as a viewer shows them or as measurements. Importing this needs the `dicom` extra."""

import io
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from pydicom import Dataset, dcmread, uid

from dualtrain.images.dicom_codecs import decode_frame_at
from dualtrain.images.dicom_levels import has_own_transforms, measured, scale_of, shown_colours, shown_greys
from dualtrain.images.dropped import Dropped
from dualtrain.images.formats import DICOM_PREAMBLE_BYTES, check_pixel_limit
from dualtrain.images.header import Header
from dualtrain.images.shapes import UnreadableImage
from dualtrain.images.slices import Slice, stacks_of

_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
_PHASE_TAGS = (
    "ImageType",
    "EchoNumbers",
    "EchoTime",
    "DiffusionBValue",
    "TemporalPositionIdentifier",
    "ContrastBolusAgent",
    "ConvolutionKernel",
    "AcquisitionNumber",
)
_PHASE_TAGS_OF_A_FRAME = (
    ("FrameContentSequence", "StackID"),
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("MREchoSequence", "EffectiveEchoTime"),
    ("MRDiffusionSequence", "DiffusionBValue"),
    ("MRImageFrameTypeSequence", "FrameType"),
)


def read_shape(file: IO[bytes]) -> tuple[int, int, int, int]:
    """The height, width, channels and bits of what `read_frame` gives."""
    return _shape(_read(file, stop_before_pixels=True))


def describe(file: IO[bytes]) -> Header:
    dataset = _read(file, stop_before_pixels=True)
    (height, width, channels, bits), modality = _shape(dataset), dataset.get("Modality")
    total = int(dataset.get("TotalPixelMatrixRows") or 0) * int(dataset.get("TotalPixelMatrixColumns") or 0)
    if total > height * width or dataset.get("SOPClassUID") == uid.VLWholeSlideMicroscopyImageStorage:
        names = (str(dataset.get(keyword) or "") for keyword in ("SeriesInstanceUID", "ContainerIdentifier"))
        is_level = not {"LABEL", "OVERVIEW"} & set(dataset.get("ImageType") or ())
        lossy = (
            dataset.get("LossyImageCompression") == "01" or dataset.file_meta.TransferSyntaxUID == uid.JPEGBaseline8Bit
        )
        whole = "|".join(names).strip("|")
        return Header(is_lossy=lossy, is_slide=True, whole=whole, rank=total if is_level else -1)
    if channels == 3:
        return Header(3, _frame_count(dataset), dataset.BitsStored if dataset.get("SamplesPerPixel") == 3 else 8)
    slope, intercept, window = scale_of(dataset)
    is_ct = modality == "CT" or (not modality and dataset.get("SOPClassUID") in _CT_CLASSES)
    is_ct = is_ct or dataset.get("RescaleType") == "HU"
    # A radiograph is exposed for itself. A slice that has no window must not be stretched unlike the next.
    is_slice = modality in ("MR", "NM") or "ImagePositionPatient" in dataset or intercept < 0
    inverted = dataset.get("PhotometricInterpretation") == "MONOCHROME1"
    return Header(
        1,
        _frame_count(dataset),
        bits,
        is_quantitative=bits > 8 and (is_ct or modality == "PT" or (is_slice and window is None and not inverted)),
        has_whole_hounsfield_units=is_ct
        and slope == 1
        and intercept % 1 == 0
        and dataset.BitsAllocated == 16
        and (bool(dataset.get("PixelRepresentation")) or dataset.BitsStored < 16 or intercept < 0),
        window=window,
    )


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
    order = [index for stack in _frame_stacks(dataset) for index in stack] if every else [0]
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


def read_stack_numbers(file: IO[bytes]) -> np.ndarray:
    """The number of the stack of each frame that `read_frames` gives."""
    stacks = _frame_stacks(_read(file, stop_before_pixels=True))
    return np.repeat(np.arange(len(stacks)), list(map(len, stacks)))


def read_slice(file: IO[bytes]) -> Slice:
    dataset = _read(file, stop_before_pixels=True)
    number, orientation = dataset.get("InstanceNumber"), dataset.get("ImageOrientationPatient")
    depth, is_scout = (
        _depth(dataset.get("ImagePositionPatient"), orientation),
        "LOCALIZER" in (dataset.get("ImageType") or ()),
    )
    shared = (dataset.get(keyword) for keyword in ("Rows", "Columns", "SamplesPerPixel", "FrameOfReferenceUID"))
    return Slice(
        str(dataset.get("StudyInstanceUID") or ""),
        str(dataset.get("SeriesInstanceUID") or ""),
        depth,
        None if number in (None, "") else int(number),
        tuple(map(float, orientation or ())),
        tuple(map(str, (is_scout, *shared))),
        tuple(str(dataset.get(keyword)) for keyword in _PHASE_TAGS),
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


def _frame_stacks(dataset: Dataset) -> list[list[int]]:
    """The frames as they are stored, unless each gives its position."""
    shared, slices = list(dataset.get("SharedFunctionalGroupsSequence") or ()), []

    def value(own: Dataset, sequence: str, keyword: str) -> Any:
        return next((group.get(sequence)[0].get(keyword) for group in (own, *shared) if group.get(sequence)), None)

    for number, own in enumerate(dataset.get("PerFrameFunctionalGroupsSequence") or ()):
        orientation = value(own, "PlaneOrientationSequence", "ImageOrientationPatient")
        depth = _depth(value(own, "PlanePositionSequence", "ImagePositionPatient"), orientation)
        phase = tuple(str(value(own, *tag)) for tag in _PHASE_TAGS_OF_A_FRAME)
        slices.append(Slice(depth=depth, number=number, orientation=tuple(map(float, orientation or ())), phase=phase))
    placed = len(slices) == _frame_count(dataset) and all(each.depth is not None for each in slices)
    return stacks_of(slices) if placed else [list(range(_frame_count(dataset)))]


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
