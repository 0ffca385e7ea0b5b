"""Real NIfTI files as dualtrain reads them, beside nibabel's own canonical voxels.

    python benchmarks/nifti.py [FOLDER ...]

Without a folder it takes the test files that come with nibabel.
"""

import sys
from pathlib import Path

import nibabel
import numpy as np

from dualtrain.images.instruments import Bands
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UnreadableImage
from dualtrain.images.stacks import read_values


def compared(path: Path) -> str:
    try:
        frames = read_values([path], Packing(bands=Bands(), frames=True), set())
    except UnreadableImage as error:
        return f"refused: {error}"
    image = nibabel.load(path)
    voxels = np.asarray(nibabel.as_closest_canonical(image).dataobj)
    if voxels.dtype.names:
        voxels = np.stack([voxels[name] for name in voxels.dtype.names], -1)
    # From right, front and head, with the volumes last, to volumes, head, back and left.
    expected = voxels.reshape(*voxels.shape[:3], -1, frames.shape[3])[::-1, ::-1].transpose(3, 2, 1, 0, 4)
    expected = expected.reshape(-1, *expected.shape[2:]).astype(frames.dtype)
    verdict = "equal" if np.array_equal(frames, expected, equal_nan=True) else "DIFFERENT"
    return f"{verdict}: {''.join(nibabel.aff2axcodes(image.affine))} {image.get_data_dtype()} {image.shape}"


if __name__ == "__main__":
    for folder in sys.argv[1:] or [Path(nibabel.__file__).parent / "tests" / "data"]:
        for file in sorted([*Path(folder).rglob("*.nii"), *Path(folder).rglob("*.nii.gz")]):
            print(file.name, compared(file))
