"""Masks as pictures in a folder, paired with the images by name."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from dualtrain.console import say, warn
from dualtrain.errors import UserError, quoted
from dualtrain.images.codecs import as_unreadable
from dualtrain.images.formats import is_lossy, is_tiff
from dualtrain.images.masks import BACKGROUND, IGNORE, nearest
from dualtrain.images.npy import load_array
from dualtrain.images.orientation import orientation_of, upright
from dualtrain.images.rasters import Raster, Rectangle, huge_raster, squares
from dualtrain.images.shapes import UnreadableImage
from dualtrain.packing.masks.colours import Legend, Tally, as_values, refuse_mixed_backgrounds, settle
from dualtrain.packing.masks.source import FOREGROUND, Mask, MaskSource, Size, of_shapes, stem_of
from dualtrain.packing.samples import Samples

_ASPECT_TOLERANCE = 0.02
_TALLIED_SIDE = 4096
_BACKGROUNDS = (BACKGROUND, "bg")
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
        base, own_ending = split_ending(posixpath.basename(stem_of(name)), by_base)
        for index in by_base.get(base, ()):
            by_ending[own_ending][index].append(name)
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
    if ending is not None and ending not in by_ending:
        raise UserError(f"No mask in {folder} is named like an image and then {ending!r}. They end in {quoted(usual)}.")
    found = by_ending[usual[0] if ending is None else ending]

    @cache
    def owners(name: str) -> list[str]:
        base, _ = split_ending(posixpath.basename(stem_of(name)), by_base)
        return _closest(name, {stems[each] for each in by_base[base]})

    def own_file(stem: str, names: list[str]) -> Path | None:
        """Where several images have one name, each takes the mask in the folders of the same names."""
        best = [name for name in _closest(stem, names) if stem in owners(name)]
        if len(best) > 1 or (best and len(owners(best[0])) > 1):
            raise UserError(
                f"The mask of {stem} is unclear among {quoted(names, 3)} in {folder}. Keep one for each image, in "
                "folders that are named like the image's."
            )
        return folder / best[0] if best else None

    return [own_file(stem, found.get(at, [])) for at, stem in enumerate(stems)]


def split_ending(stem: str, images: Container[str]) -> tuple[str, str]:
    """The longest of `images` with which a mask's name starts, or "", and the rest."""
    cuts = [len(stem), *reversed([each.start() for each in _ENDING.finditer(stem)])]
    cut = next((cut for cut in cuts if stem[:cut] in images), 0)
    return stem[:cut], stem[cut:]


def _closest(path: str, others: Iterable[str]) -> list[str]:
    """Those that have the most folders' names in common with `path`."""
    folders = set(path.split("/")[:-1])
    shared = {other: len(folders.intersection(other.split("/")[:-1])) for other in others}
    most = max(shared.values(), default=0)
    return [other for other, count in shared.items() if count == most]


def file_masks(files: list[Path | None], where: object, given: dict[int, str] | None, workers: int) -> MaskSource:
    legend = _legend(files, where, given, workers)
    found = np.array([each is not None for each in files])
    return MaskSource(legend.masking, found, lambda index, size: _mask(files[index], legend, size))


def class_folders(
    folder: Path,
    by_class: dict[str, list[Path | None]],
    given: dict[int, str] | None,
    size_of: Callable[[int], Size | None],
    workers: int,
) -> MaskSource:
    """A folder of yes-or-no masks for each class. An image that lacks one has none of that class."""
    found = np.array([any(files) for files in zip(*by_class.values(), strict=True)])
    # The background is whatever the other classes leave, and the folders name the classes.
    by_class = {name: files for name, files in by_class.items() if name.strip("_").casefold() not in _BACKGROUNDS}
    given = given and {value: name if name in (BACKGROUND, "ignore") else FOREGROUND for value, name in given.items()}
    legends = {name: _legend(files, folder / name, given, workers) for name, files in by_class.items()}
    refuse_mixed_backgrounds(legends)
    for name, legend in legends.items():
        if len(legend.masking.classes) != 2 or legend.masking.classes[0] != BACKGROUND:
            raise UserError(f"The masks in the folder {name} hold {quoted(legend.masking.values)}, and not yes or no.")

    def planes(index: int, size: Size) -> Mask:
        masks = [_mask(files[index], legends[name], size) for name, files in by_class.items()]
        return lambda rectangle: np.concatenate([mask(rectangle) for mask in masks])

    return of_shapes(list(by_class), found, planes, size_of)


def _legend(files: list[Path | None], where: object, given: dict[int, str] | None, workers: int) -> Legend:
    def tallies(file: Path) -> list[Tally]:
        raster = _opened(file)
        with file.open("rb") as opened:
            lossy = is_lossy(opened)
        pieces = squares(raster.size, _TALLIED_SIDE)
        return [Tally.of(_values(file, raster, each), lossy, each, raster.size) for each in pieces]

    def in_turn(pool: ThreadPoolExecutor, known: list[Path]) -> Iterator[Tally]:
        for start in range(0, len(known), 16 * workers):  # So that the tallies of many JPEGs don't pile up.
            for each in pool.map(tallies, known[start : start + 16 * workers]):
                yield from each

    with ThreadPoolExecutor(workers) as pool:
        legend = settle(in_turn(pool, list(filter(None, files))), given, where)
    if not given and "ignore" in legend.classes.values():
        say(f"255 in {where} marks pixels without a label. If it is a class, name all values in --mask-classes.")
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
            values = np.squeeze(load_array(opened) if file.suffix.lower() == ".npy" else _tiff_pixels(file))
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
        return _without_alpha(np.asarray(image.convert("RGBA")))


def _tiff_pixels(file: Path) -> np.ndarray:
    from tifffile import PHOTOMETRIC, TiffFile

    with TiffFile(file) as tiff:
        page = tiff.pages.first
        if len(tiff.pages) > 1 and tiff.pages[1].shape == page.shape:
            raise UnreadableImage("it has several pages, and a mask is one picture")
        values = page.asarray()
    is_rgba = page.photometric == PHOTOMETRIC.RGB and values.shape[2:] == (4,) and values.dtype == np.uint8
    return _without_alpha(values) if is_rgba else values


def _without_alpha(pixels: np.ndarray) -> np.ndarray:
    """An overlay's marks may all be faint, so only what is under half as opaque as the strongest becomes black."""
    colours, alpha = pixels[..., :3], pixels[..., 3]
    if not colours.any():  # Black on nothing: the shape lies in the transparency.
        return alpha if np.ptp(alpha) else colours[..., 0]
    return np.where(alpha[..., None] > alpha.max() // 2, colours, 0)


def _has_usual_palette(image: Image.Image) -> bool:
    """Whether it is PASCAL VOC's, whose numbers are the classes. Any other may be in a new order in each file."""
    return (image.getpalette() or [])[:6] == [0, 0, 0, 128, 0, 0]
