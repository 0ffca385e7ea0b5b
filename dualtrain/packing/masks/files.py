"""Masks as pictures in a folder, paired with the images by name."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from dualtrain.console import warn
from dualtrain.errors import UserError, quoted
from dualtrain.images.codecs import as_unreadable
from dualtrain.images.formats import is_lossy, is_tiff
from dualtrain.images.masks import BACKGROUND, IGNORE, nearest
from dualtrain.images.orientation import orientation_of, upright
from dualtrain.images.rasters import Raster, Rectangle, huge_raster, squares
from dualtrain.images.shapes import UnreadableImage
from dualtrain.packing.masks.colours import Legend, Tally, as_values, settle
from dualtrain.packing.masks.source import Mask, MaskSource, Size, of_shapes, stem_of
from dualtrain.packing.samples import Samples

_ASPECT_TOLERANCE = 0.02
_TALLIED_SIDE = 4096
_ENDING = re.compile(r"[-_. ]|(mask|label|seg|gt)", re.IGNORECASE)
"""What may follow an image's name in its mask's. A digit may not, or 1.png would take 10.png."""


def paired(samples: Samples, folder: Path, names: list[str], ending: str | None = None) -> list[Path | None]:
    """Each sample's file among the `names` below `folder`. All have the image's name and one ending, such as _mask."""
    stems = [stem_of(file) for file in samples.files]
    own = {os.path.realpath(samples.folder / file) for file in samples.files} if folder.is_dir() else set()
    by_base, by_ending = defaultdict(list), defaultdict[str, dict[int, list[str]]](lambda: defaultdict(list))
    for index, stem in enumerate(stems):
        by_base[posixpath.basename(stem)].append(index)
    for name in (name for name in names if os.path.realpath(folder / name) not in own):
        base = posixpath.basename(stem_of(name))
        cuts = [len(base), *reversed([each.start() for each in _ENDING.finditer(base)])]
        if cut := next((cut for cut in cuts if base[:cut] in by_base), 0):
            for index in by_base[base[:cut]]:
                by_ending[base[cut:]][index].append(name)
    if not by_ending:
        raise UserError(
            f"{folder} holds no mask that is named like an image, such as {posixpath.basename(stems[0])}.png or "
            f"{posixpath.basename(stems[0])}_mask.png."
        )
    most = max(map(len, by_ending.values()))
    usual = sorted(each for each, found in by_ending.items() if 2 * len(found) > most)
    if ending is None and len(usual) > 1:
        raise UserError(
            f"The masks in {folder} end in {quoted(usual)}. Choose one, as in --masks '{folder}/*{usual[0]}.png'."
        )
    found = by_ending[usual[0] if ending is None else ending]
    return [
        _likeliest(folder, found.get(at, []), stem, len(by_base[posixpath.basename(stem)]))
        for at, stem in enumerate(stems)
    ]


def _likeliest(folder: Path, names: list[str], stem: str, namesakes: int) -> Path | None:
    """Where several images have one name, each takes the mask in the folders of the same names."""
    folders = set(stem.split("/")[:-1])
    shared = [len(folders & set(name.split("/")[:-1])) for name in names]
    best = [name for name, count in zip(names, shared, strict=True) if count == max(shared)]
    if len(best) > 1 or (namesakes > 1 and best and not max(shared)):
        raise UserError(f"The mask of {stem} is unclear among {quoted(names, 3)} in {folder}. Keep one for each image.")
    return folder / best[0] if best else None


def file_masks(files: list[Path | None], where: object, given: dict[int, str] | None, workers: int) -> MaskSource:
    legend = _legend(files, where, given, workers)
    found = np.array([each is not None for each in files])
    return MaskSource(legend.masking, found, lambda index, size: _mask(files[index], legend, size))


def class_folders(
    by_class: dict[str, list[Path | None]], size_of: Callable[[int], Size | None], workers: int
) -> MaskSource:
    """A folder of yes-or-no masks for each class. An image that lacks one has none of that class."""
    legends = {name: _legend(files, name, None, workers) for name, files in by_class.items()}
    for name, legend in legends.items():
        if len(legend.masking.classes) != 2 or legend.masking.classes[0] != BACKGROUND:
            raise UserError(f"The masks in the folder {name} hold {quoted(legend.masking.values)}, and not yes or no.")

    def planes(index: int, size: Size) -> Mask:
        masks = [_mask(files[index], legends[name], size) for name, files in by_class.items()]
        return lambda rectangle: np.concatenate([mask(rectangle) for mask in masks])

    found = np.array([any(files) for files in zip(*by_class.values(), strict=True)])
    return of_shapes(list(by_class), found, planes, size_of)


def _legend(files: list[Path | None], where: object, given: dict[int, str] | None, workers: int) -> Legend:
    def tallies(file: Path) -> list[Tally]:
        raster = _opened(file)
        with file.open("rb") as opened:
            lossy = is_lossy(opened)
        return [Tally.of(_values(file, raster, each), lossy) for each in squares(raster.size, _TALLIED_SIDE)]

    def in_turn(pool: ThreadPoolExecutor, known: list[Path]) -> Iterator[Tally]:
        for start in range(0, len(known), 16 * workers):  # So that the tallies of many JPEGs don't pile up.
            for each in pool.map(tallies, known[start : start + 16 * workers]):
                yield from each

    with ThreadPoolExecutor(workers) as pool:
        legend = settle(in_turn(pool, list(filter(None, files))), given, where)
    if legend.snaps:
        warn(f"The masks in {where} have soft edges. A pixel counts as the nearest of {quoted(legend.masking.values)}.")
    return legend


def _mask(file: Path | None, legend: Legend, size: Size) -> Mask:
    """A mask of its image's shape and another size is scaled to it. Without a file, all is background."""
    if file is None:
        blank = 0 if legend.masking.classes[0] == BACKGROUND else IGNORE
        return lambda rectangle: np.full((1, *rectangle[2:]), blank, np.uint8)
    raster = _opened(file)
    if abs(np.log(raster.size[0] / raster.size[1] * size[1] / size[0])) > _ASPECT_TOLERANCE:
        turned = " The image may be turned by its EXIF tag, and the mask not." if raster.size == size[::-1] else ""
        raise UserError(
            f"The mask {file} is {raster.size[0]}x{raster.size[1]} px, and its image {size[0]}x{size[1]}.{turned} "
            "Mend it, or move the image away."
        )
    rows, columns = (nearest(*sides) for sides in zip(size, raster.size, strict=True))

    def read(rectangle: Rectangle) -> np.ndarray:
        down, across = rows[rectangle.slices[0]], columns[rectangle.slices[1]]
        own = Rectangle(int(down[0]), int(across[0]), int(down[-1] - down[0]) + 1, int(across[-1] - across[0]) + 1)
        mask = legend.apply(_values(file, raster, own))
        return (mask if raster.size == size else mask[down - own.top][:, across - own.left])[None]

    return read


def _values(file: Path, raster: Raster, rectangle: Rectangle) -> np.ndarray:
    try:
        return as_values(raster.read(rectangle))
    except UnreadableImage as error:
        raise UserError(f"The mask {file} is unreadable: {error}.") from None


def _opened(file: Path) -> Raster:
    """A palette's numbers, grey levels, or colours. What is transparent is black."""
    try:
        with as_unreadable():
            return huge_raster(file) or Raster.of(_pixels(file))
    except (UnreadableImage, OSError) as error:
        raise UserError(f"The mask {file} is unreadable: {error}. Mend it, or move its image away.") from None


def _pixels(file: Path) -> np.ndarray:
    with file.open("rb") as opened:
        if file.suffix.lower() == ".npy" or is_tiff(opened):
            from tifffile import imread

            values = np.squeeze(np.load(file) if file.suffix.lower() == ".npy" else imread(file, key=0))
            whole = values.astype(np.int32)
            if (whole != values).any() or whole.min() < 0 or whole.max() > 65535 or values.shape[2:] not in ((), (3,)):
                raise UnreadableImage("a mask is one picture of whole numbers from 0, or of colours")
            return whole
    with Image.open(file) as stored:
        image = upright(stored, orientation_of(stored))
        if image.mode == "P" and not _has_usual_palette(image):
            image = image.convert("RGBA")
        if image.mode in ("P", "L") or image.mode.startswith("I"):
            return np.asarray(image)
        colours = np.asarray(image.convert("RGBA"))
    if not colours[..., :3].any():  # Black on nothing: the shape lies in the transparency.
        return colours[..., 3] if np.ptp(colours[..., 3]) else colours[..., 0]
    return np.where(colours[..., 3:] > 127, colours[..., :3], 0)


def _has_usual_palette(image: Image.Image) -> bool:
    """Whether it is PASCAL VOC's, whose numbers are the classes. Any other may be in a new order in each file."""
    return (image.getpalette() or [])[:6] == [0, 0, 0, 128, 0, 0]
