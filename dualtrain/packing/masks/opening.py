"""From `--masks` and its options to a `MaskSource`."""

import os
import posixpath
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from dualtrain.console import say, warn
from dualtrain.data.roles import role_of, words_of
from dualtrain.data.tables.table import read_table
from dualtrain.errors import UserError, quoted
from dualtrain.images.files import list_files
from dualtrain.images.formats import EXTENSIONS
from dualtrain.images.masks import IGNORE, RunOrder
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UnreadableImage
from dualtrain.packing.masks.colours import parse_classes
from dualtrain.packing.masks.files import class_folders, file_masks, paired, split_ending
from dualtrain.packing.masks.polygons import coco_masks, geojson_masks
from dualtrain.packing.masks.run_lengths import run_length_masks
from dualtrain.packing.masks.source import Mask, MaskSource, Size, stem_of
from dualtrain.packing.masks.storing import upright_size
from dualtrain.packing.samples import Samples

COLUMN = "mask"
"""The column that stands for the masks in `data.label`."""
_WITHOUT_A_MASK = {"skip": "They are left out", "empty": "Their masks are empty", "ignore": "Their pixels add no loss"}
_MASK_FOLDERS = {"mask", "label", "annotation", "gt"}


@dataclass(frozen=True)
class MaskOptions:
    path: Path
    """A folder, a pattern such as `masks/*_first.png`, a table, or COCO's JSON."""
    classes: str | None
    missing: str
    run_order: RunOrder | None

    def __post_init__(self) -> None:
        if self.missing not in ("stop", "empty", "skip", "ignore") or self.run_order not in (None, "columns", "rows"):
            raise UserError("--missing-masks takes stop, empty, skip or ignore, and --run-order columns or rows.")
        if not self.place.exists():
            raise UserError(f"--masks {self.place} does not exist.")

    @property
    def ending(self) -> str | None:
        """What follows an image's name in its mask's, if a pattern says so."""
        return stem_of(self.path.name)[1:] if self.path.name.startswith("*") else None

    @property
    def place(self) -> Path:
        return self.path if self.ending is None else self.path.parent


def with_masks(samples: Samples, options: MaskOptions, workers: int) -> tuple[Samples, MaskSource]:
    """The samples that are to be packed, with the column `mask`, and their masks."""
    samples = _without_masks_as_images(samples, options)
    source = _opened(samples, options, workers)
    lacking = [samples.ids[index] for index in np.flatnonzero(~source.found)]
    fault = f"{len(lacking):,} of the {len(samples):,} images, such as {quoted(lacking, 3)}, have no mask"
    fault += f" in {options.place}"
    if lacking and options.missing == "stop":
        raise UserError(
            f"{fault}. If they hold nothing to mark, give --missing-masks empty. To leave them out, give "
            "--missing-masks skip. To keep them for their other labels, give --missing-masks ignore."
        )
    if lacking:
        warn(f"{fault}. {_WITHOUT_A_MASK[options.missing]}.")
    kept = np.flatnonzero(source.found | (options.missing != "skip")).tolist()
    masking = source.masking
    drawn = [
        f"{name} ({value})" if name != value else name
        for name, value in zip(masking.classes, masking.values, strict=False)
    ]
    say(f"The masks' classes{', which overlap' if masking.overlapping else ''}: {', '.join(drawn or masking.classes)}.")
    samples = samples.in_order(kept)
    if COLUMN not in map(str.casefold, samples.columns):
        samples = replace(samples, columns=samples.columns | {COLUMN: [options.place.name] * len(kept)})

    def mask(index: int, size: Size) -> Mask:
        if options.missing == "ignore" and not source.found[kept[index]]:
            return lambda rectangle: np.full((masking.planes, rectangle.height, rectangle.width), IGNORE, np.uint8)
        return source.mask(kept[index], size)

    return samples, MaskSource(masking, source.found[kept], mask)


def _without_masks_as_images(samples: Samples, options: MaskOptions) -> Samples:
    """A folder of images may hold the masks too: in a folder within it, or beside them under a longer name."""
    if samples.rows is not None or not options.place.is_dir():
        return samples
    masks, images = (Path(os.path.realpath(each)) for each in (options.place, samples.folder))
    if masks == images:
        left_out = _masks_among(samples.files)
    else:
        left_out = {file for file in samples.files if images in masks.parents and masks in (images / file).parents}
    return samples.in_order([index for index, file in enumerate(samples.files) if file not in left_out])


def _masks_among(files: list[str]) -> set[str]:
    """Those in folders such as train/masks, or else those with an image's name and a usual ending, or else the PNGs
    that are named like an image of another format."""
    in_folders = {
        file for file in files if _MASK_FOLDERS & {word.removesuffix("s") for word in words_of(posixpath.dirname(file))}
    }
    if 0 < len(in_folders) < len(files):
        return in_folders
    stems, parts = set(map(stem_of, files)), {}
    for stem in stems:
        if cuts := [cut for cut, letter in enumerate(stem) if letter in "-_. " and stem[:cut] in stems]:
            parts[stem] = stem[: cuts[-1]], stem[cuts[-1] :]
    counts = Counter(ending for _, ending in parts.values())
    usual = {ending for ending, count in counts.items() if 4 * count > max(counts.values())}
    # Beside a and a_mask, a_2 is an image if there is an a_2_mask.
    masks = {
        stem
        for stem, (image, ending) in parts.items()
        if ending in usual and not any(stem + each in stems and image + each in stems for each in usual)
    }
    others = {stem_of(file) for file in files if not file.lower().endswith(".png")}
    twins = {file for file in files if file.lower().endswith(".png") and stem_of(file) in others}
    return twins if len(twins) > len(masks) else {file for file in files if stem_of(file) in masks}


def _opened(samples: Samples, options: MaskOptions, workers: int) -> MaskSource:
    place, size_of = options.place, cache(partial(_size_or_none, samples))
    names = list_files(place) if place.is_dir() else []
    pictures = [name for name in names if name.lower().endswith((*EXTENSIONS, ".npy"))]
    if options.ending is not None and (suffix := options.path.suffix.lower()) in EXTENSIONS:
        pictures = [name for name in pictures if name.lower().endswith(suffix)]
    shapes = [name for name in names if name.lower().endswith((".geojson", ".json"))]
    is_of_shapes = options.path.suffix.lower() in (".geojson", ".json") or len(shapes) > len(pictures) - len(
        samples
    ) * (place.resolve() == samples.folder.resolve())
    if options.classes and (place.is_file() or is_of_shapes):
        raise UserError("--mask-classes names the values of mask pictures. Tables and polygons name their own classes.")
    if place.is_file() and is_of_shapes and place.suffix.lower() in (".geojson", ".json"):
        return coco_masks(place, samples, size_of)
    if place.is_file():
        return run_length_masks(read_table(place), samples, size_of, options.run_order)
    if is_of_shapes:
        return geojson_masks(paired(samples, place, shapes, options.ending), samples, size_of)
    given = parse_classes(options.classes) if options.classes else None
    if folders := _class_folders(samples, pictures, options.ending):
        own = {name: [each for each in pictures if each.startswith(f"{name}/")] for name in folders}
        by_class = {name: paired(samples, place, own[name], options.ending) for name in folders}
        return class_folders(place, by_class, given, size_of, workers)
    return file_masks(paired(samples, place, pictures, options.ending), place, given, workers)


def _class_folders(samples: Samples, pictures: list[str], ending: str | None) -> list[str]:
    """The masks' folders, if each is a class's: the images have no such folders, and two hold a mask of one image."""
    folders = sorted({name.partition("/")[0] for name in pictures if "/" in name})
    of_images = {folder for file in samples.files for folder in file.split("/")[:-1]}
    names = [stem_of(name.partition("/")[2]) for name in pictures]
    are_classes = not of_images.intersection(folders) and not any(map(role_of, folders)) and all(names)
    if ending is None:  # Each class may have its own.
        images = {posixpath.basename(stem_of(file)) for file in samples.files}
        names = [name.removesuffix(split_ending(posixpath.basename(name), images)[1]) or name for name in names]
    homes = {(picture.partition("/")[0], name) for picture, name in zip(pictures, names, strict=True)}
    return folders if are_classes and len(set(names)) < len(homes) else []


def _size_or_none(samples: Samples, index: int) -> Size | None:
    with suppress(UnreadableImage, OSError):  # It is named when it is packed.
        return upright_size(samples.path(index), Packing())
    return None
