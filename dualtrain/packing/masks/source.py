"""What every form of masks is reduced to."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dualtrain.errors import UserError, quoted
from dualtrain.images.formats import ARRAY_EXTENSIONS, EXTENSIONS, SLIDE_EXTENSIONS
from dualtrain.images.masks import BACKGROUND, IGNORE, Masking
from dualtrain.images.rasters import Rectangle, squares
from dualtrain.packing.samples import Samples

FOREGROUND = "foreground"
Size = tuple[int, int]
Mask = Callable[[Rectangle], np.ndarray]
"""Gives a rectangle of one image's mask."""
_CHECKED_SIDE = 4096


@dataclass(frozen=True)
class MaskSource:
    masking: Masking
    found: np.ndarray
    """Whether each sample has a mask."""
    mask: Callable[[int, Size], Mask]
    """Opens a sample's, given its image's upright size. It is safe to call from many threads."""


def stem_of(name: str) -> str:
    known = name.lower().endswith((*EXTENSIONS, *ARRAY_EXTENSIONS, *SLIDE_EXTENSIONS, ".geojson", ".json"))
    return posixpath.splitext(name)[0] if known else name


def places_of(names: Iterable[str], samples: Samples, where: object) -> dict[str, int]:
    """Find the sample that each name means, with or without its folders and extension. Unknown names are left out."""
    by_form: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(3)]

    def forms(name: str) -> tuple[str, str, str]:
        path = name.strip().replace("\\", "/").removeprefix("./")
        return path, stem_of(path), posixpath.basename(stem_of(path))

    for index, sample in enumerate(samples.ids):
        for known, form in zip(by_form, forms(sample), strict=True):
            known[form].append(index)
    claims: dict[int, dict[str, int]] = defaultdict(dict)
    for name in dict.fromkeys(names):
        matches = [known.get(form, []) for known, form in zip(by_form, forms(name), strict=True)]
        if len(found := next(filter(None, matches), [])) > 1:
            meant = quoted([samples.ids[each] for each in found], 3)
            raise UserError(f"{where} names {name!r}, which may be {meant}. Give its folder too.")
        if found:
            folders = [set(forms(each)[0].split("/")[:-1]) for each in (name, samples.ids[found[0]])]
            claims[found[0]][name] = len(folders[0] & folders[1]) - len(folders[0] - folders[1])
    places: dict[str, int] = {}
    for index, fits in claims.items():  # val/1.jpg does not mean train/1.jpg, if that has rows of its own.
        best = [name for name, fit in fits.items() if fit == max(fits.values())]
        if len({posixpath.dirname(forms(name)[0]) for name in best}) > 1:
            raise UserError(
                f"{where} names {quoted(best, 3)}, and each may be {samples.ids[index]}. Pack the folder that holds "
                "them all."
            )
        places |= dict.fromkeys(best, index)
    return places


def of_shapes(
    classes: list[str],
    found: np.ndarray,
    planes: Callable[[int, Size], Mask],
    size_of: Callable[[int], Size | None],
    **masking: Any,
) -> MaskSource:
    """Masks that are drawn class by class. If no two classes ever overlap, they become one plane with a background."""
    if len(classes) >= IGNORE - 1 or BACKGROUND in classes:
        raise UserError(f"Masks may have up to {IGNORE - 2} classes, of which none is called {BACKGROUND}.")
    source = MaskSource(Masking(tuple(classes), True, **masking), found, planes)
    for index in np.flatnonzero(found).tolist() if len(classes) > 1 else ():
        if (size := size_of(index)) is not None:
            mask = planes(index, size)
            if any(((mask(each) == 1).sum(0) > 1).any() for each in squares(size, _CHECKED_SIDE)):
                return source

    def joined(index: int, size: Size) -> Mask:
        mask = planes(index, size)

        def read(rectangle: Rectangle) -> np.ndarray:
            drawn = mask(rectangle)
            numbers = np.arange(1, len(classes) + 1, dtype=np.uint8)[:, None, None]
            return np.where(drawn == IGNORE, np.uint8(IGNORE), drawn * numbers).max(0, keepdims=True)

        return read

    return MaskSource(replace(source.masking, classes=(BACKGROUND, *classes), overlapping=False), found, joined)
