"""From a DICOM's stored values to levels from black to white."""

import zlib

import numpy as np
from pydicom import Dataset
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi, apply_windowing

from dualtrain.images.shapes import UnreadableImage

# A header that declares this many bits gives the size of the container, and says nothing of the values.
_CONTAINER_BITS = 16
_FRAME_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_FRAME_TRANSFORMS = ("PixelValueTransformationSequence", "FrameVOILUTSequence")


def measured(stored: np.ndarray, dataset: Dataset, frame: int) -> np.ndarray:
    """The values in the modality's unit, such as Hounsfield's. It changes `dataset`."""
    _gather_transforms(dataset, frame)
    return apply_modality_lut(stored if stored.dtype.kind == "f" else stored.astype(np.int64), dataset)


def scale_of(dataset: Dataset) -> tuple[float, float, str | None]:
    """The first frame's slope and intercept, and its `Header.window`. It changes `dataset`."""
    _gather_transforms(dataset, 0)
    slope, intercept = float(dataset.get("RescaleSlope", 1)), float(dataset.get("RescaleIntercept", 0))
    if tables := dataset.get("VOILUTSequence") or (not _has_window(dataset) and dataset.get("ModalityLUTSequence")):
        return slope, intercept, f"{tables[0].LUTDescriptor} {zlib.crc32(repr(tables[0].get('LUTData')).encode())}"
    if _has_window(dataset):
        return (
            slope,
            intercept,
            repr([float(np.ravel(dataset.get(name))[0]) for name in ("WindowCenter", "WindowWidth")]),
        )
    bits = dataset.BitsStored
    return (
        slope,
        intercept,
        repr((slope, intercept, bits, dataset.PixelRepresentation)) if bits < _CONTAINER_BITS else None,
    )


def has_own_transforms(dataset: Dataset) -> bool:
    """Whether its frames have."""
    return any(each.get(name) for each in dataset.get(_FRAME_GROUPS[1]) or () for name in _FRAME_TRANSFORMS)


def shown_greys(stored: np.ndarray, dataset: Dataset, bits: int, frame: int = 0) -> np.ndarray:
    """Modality LUT, then VOI LUT or window, then inversion. It changes `dataset`."""
    _gather_transforms(dataset, frame)
    if stored.dtype.kind == "f" or stored.itemsize > 2:
        if not np.isfinite(stored).all():
            raise UnreadableImage("some of its floating-point pixels are not finite")
        return _levels(stored, dataset, bits)
    # pydicom works in float64, so it is given each possible value once instead of 20 million pixels.
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    positions = np.dtype(f"u{stored.itemsize}")
    values = np.arange(256**stored.itemsize, dtype=positions).view(stored.dtype).clip(stored.min(), stored.max())
    return _levels(values, dataset, bits)[stored.view(positions)]


def shown_colours(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    """RGB with 8 bits."""
    depth = dataset.BitsStored
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        stored = apply_color_lut(stored, dataset)[..., :3]
        # Entries of 8 bits are sometimes kept in 16.
        declared = dataset.RedPaletteColorLookupTableDescriptor[2]
        depth = 8 if stored.itemsize == 1 or (declared == 8 and stored.max() < 256) else 16
    if stored.shape[2:] != (3,):
        raise UnreadableImage(f"its {dataset.PhotometricInterpretation} pixels are neither grey nor RGB")
    if depth != 8:
        stored = (stored * (255 / (2**depth - 1))).round()
    return np.ascontiguousarray(stored, np.uint8)


def _gather_transforms(dataset: Dataset, frame: int) -> None:
    """Put a frame's transforms where pydicom looks for them, and drop empty ones, on which it fails."""
    for group, place in zip(_FRAME_GROUPS, (0, frame), strict=True):
        for transform in _FRAME_TRANSFORMS:
            if dataset.get(group) and dataset[group][place].get(transform):
                dataset.update(dataset[group][place][transform][0])
    for keyword in ("RescaleSlope", "RescaleIntercept", "WindowCenter", "WindowWidth", "VOILUTFunction"):
        if keyword in dataset and dataset[keyword].is_empty:
            del dataset[keyword]
    # Floating-point images have neither, and pydicom's window reads both.
    dataset.setdefault("BitsStored", dataset.BitsAllocated)
    dataset.setdefault("PixelRepresentation", 0)


def _levels(stored: np.ndarray, dataset: Dataset, bits: int) -> np.ndarray:
    # In the stored type, pydicom's subtraction of a LUT's first value could overflow.
    values = apply_modality_lut(stored if stored.dtype.kind == "f" else stored.astype(np.int64), dataset)
    if dataset.get("VOILUTSequence") and "LUTData" in dataset.VOILUTSequence[0]:
        values, (black, white) = _through_voi_lut(values, dataset)
    elif _has_window(dataset):
        values, (black, white) = apply_windowing(values, dataset), apply_windowing(np.array([-np.inf, np.inf]), dataset)
    else:
        black, white = _range_without_window(values, dataset)
    # Where a file has both, they name the same inversion.
    if dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE":
        black, white = white, black
    shares = (values.astype(np.float64) - black) / (white - black or 1)
    return (shares.clip(0, 1) * (2**bits - 1)).round().astype(f"u{bits // 8}")


def _through_voi_lut(values: np.ndarray, dataset: Dataset) -> tuple[np.ndarray, tuple[float, float]]:
    table = dataset.VOILUTSequence[0]
    entries, first, depth = table.LUTDescriptor
    # pydicom keeps positions in the type of the entries, which for 8 bits wraps round at 256.
    table.LUTDescriptor = [entries, first, 16]
    return apply_voi(values.round().astype(np.int64), dataset), (0, 2**depth - 1)


def _has_window(dataset: Dataset) -> bool:
    # Some devices write a width of 0 for "none".
    return "WindowCenter" in dataset and np.ravel(dataset.get("WindowWidth", 0))[0] > 0


def _range_without_window(values: np.ndarray, dataset: Dataset) -> tuple[float, float]:
    if dataset.get("ModalityLUTSequence"):
        return 0, 2 ** dataset.ModalityLUTSequence[0].LUTDescriptor[2] - 1
    if dataset.BitsStored < _CONTAINER_BITS:
        lowest = -(2 ** (dataset.BitsStored - 1)) if dataset.PixelRepresentation else 0
        values = apply_modality_lut(np.array([lowest, lowest + 2**dataset.BitsStored - 1]), dataset)
    return float(values.min()), float(values.max())
