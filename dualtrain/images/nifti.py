"""A NIfTI volume's slices, scaled and in one orientation. Importing this needs the `nifti` extra.

The orientation is that of an axial DICOM series: frames run towards the head, rows towards the back, and columns
towards the patient's left. Axes are swapped and mirrored, and no voxel is resampled.
"""

import gzip
import math
from typing import IO, Any

import nibabel
import numpy as np
from nibabel.orientations import apply_orientation, axcodes2ornt, io_orientation, ornt_transform
from numpy.lib.recfunctions import structured_to_unstructured

from dualtrain.images.formats import GZIP_START, nifti_version
from dualtrain.images.header import Header
from dualtrain.images.shapes import UnreadableImage

_MOST_VALUES = 10**9
_BY_FRAME_AXIS = {"S": "SPL", "P": "PIL", "L": "LIP"}
"""Where frames, rows and columns run in an axial, a coronal and a sagittal image."""


def describe(file: IO[bytes]) -> Header:
    image = _opened(file)
    shape, dtype = _shape(image), image.get_data_dtype()
    slope, intercept = image.dataobj.slope, image.dataobj.inter
    is_picture = not _is_scaled(image) and (dtype == np.uint8 or dtype.names is not None)
    is_whole = dtype.kind in "iu" and dtype.itemsize == 2 and slope == 1 and intercept % 1 == 0
    return Header(
        channels=shape[4] * len(dtype.names or "1"),
        frames=_slices(image) * shape[3],
        bits=8 if is_picture else max(16, 8 * dtype.itemsize),
        has_fixed_range=False,
        is_quantitative=not is_picture,
        # The header names no modality. Any signed 16 bits fit into the levels of a CT without loss.
        has_whole_hounsfield_units=bool(is_whole and (intercept < 0 or (dtype.kind == "i" and intercept == 0))),
    )


def read_frames(file: IO[bytes]) -> np.ndarray:
    """[frames, height, width, channels]. A fourth axis gives one volume after the other, and a fifth the channels."""
    image = _opened(file)
    shape, orientation = _shape(image), _to_frames(image)
    values = image.get_fdata(dtype=np.float32) if _is_scaled(image) else np.asarray(image.dataobj)
    image.dataobj.file_like.read()  # gzip compares its checksum only at the end.
    if values.dtype.names:
        values = structured_to_unstructured(values)
    volumes = np.moveaxis(apply_orientation(values.reshape(*shape[:4], -1), orientation), 3, 0)
    return np.ascontiguousarray(volumes).reshape(-1, *volumes.shape[2:])


def read_stack_numbers(file: IO[bytes]) -> np.ndarray:
    """The number of the volume of each frame that `read_frames` gives."""
    image = _opened(file)
    return np.repeat(np.arange(_shape(image)[3]), _slices(image))


def _opened(file: IO[bytes]) -> Any:
    kind = nibabel.Nifti1Image if nifti_version(file) == 1 else nibabel.Nifti2Image
    is_compressed = file.read(len(GZIP_START)) == GZIP_START
    file.seek(0)
    stream = gzip.GzipFile(fileobj=file, mode="rb") if is_compressed else file
    return kind.from_file_map(kind.make_file_map({"image": stream}), mmap=False)  # type: ignore[dict-item]


def _is_scaled(image: Any) -> bool:
    return (image.dataobj.slope, image.dataobj.inter) != (1, 0)


def _shape(image: Any) -> tuple[int, ...]:
    """Three axes of space, the volumes, and the channels."""
    shape = (*image.shape, 1, 1, 1, 1)[:5]
    if math.prod(shape) != math.prod(image.shape) or sorted(shape[:3])[1] < 2:
        raise UnreadableImage(f"a NIfTI file of shape {list(image.shape)} holds no slices")
    if math.prod(shape) > _MOST_VALUES:
        raise UnreadableImage(f"a volume of shape {list(image.shape)} is above the limit of {_MOST_VALUES:,} values")
    return shape


def _to_frames(image: Any) -> np.ndarray:
    """How to turn the axes of space into frames, rows and columns. A lone slice stays one, in whatever plane."""
    if not np.isfinite(image.affine).all() or np.isnan(stored := io_orientation(image.affine)).any():
        raise UnreadableImage("its affine matrix does not say where its axes point")
    shape = _shape(image)[:3]
    frames = "LPS"[int(stored[shape.index(1), 0])] if 1 in shape else "S"
    return ornt_transform(stored, axcodes2ornt(tuple(_BY_FRAME_AXIS[frames])))


def _slices(image: Any) -> int:
    return _shape(image)[_to_frames(image)[:, 0].tolist().index(0)]
