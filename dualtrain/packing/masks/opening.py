"""From `--masks` and its options to a `MaskSource`."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from dualtrain.console import say, warn
from dualtrain.data.roles import role_of
from dualtrain.data.tables.table import read_table
from dualtrain.errors import UserError, quoted
from dualtrain.images.files import list_files
from dualtrain.images.formats import EXTENSIONS
from dualtrain.images.masks import RunOrder
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UnreadableImage
from dualtrain.packing.masks.colours import parse_classes
from dualtrain.packing.masks.files import class_folders, file_masks, paired
from dualtrain.packing.masks.polygons import coco_masks, geojson_masks
from dualtrain.packing.masks.run_lengths import run_length_masks
from dualtrain.packing.masks.source import MaskSource, Size, stem_of
from dualtrain.packing.masks.storing import upright_size
from dualtrain.packing.samples import Samples

COLUMN = "mask"
"""The column that stands for the masks in `data.label`."""


@dataclass(frozen=True)
class MaskOptions:
    path: Path
    """A folder, a pattern such as `masks/*_first.png`, a table, or COCO's JSON."""
    classes: str | None
    missing: str
    run_order: RunOrder | None

    def __post_init__(self) -> None:
        if self.missing not in ("stop", "empty", "skip") or self.run_order not in (None, "columns", "rows"):
            raise UserError("--missing-masks takes stop, empty or skip, and --run-order columns or rows.")
        if not self.place.exists():
            raise UserError(f"--masks {self.place} does not exist.")

    @property
    def ending(self) -> str | None:
        """What follows an image's name in its mask's, if a pattern says so."""
        return stem_of(self.path.name[1:]) if self.path.name.startswith("*") else None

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
            "--missing-masks skip."
        )
    if lacking:
        warn(f"{fault}. {'They are left out' if options.missing == 'skip' else 'Their masks are empty'}.")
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
    return samples, MaskSource(masking, source.found[kept], lambda index, size: source.mask(kept[index], size))


def _without_masks_as_images(samples: Samples, options: MaskOptions) -> Samples:
    """A folder of images may hold the masks too: in a folder within it, or beside them under a longer name."""
    if samples.rows is not None or not options.place.is_dir():
        return samples
    masks, images = (Path(os.path.realpath(each)) for each in (options.place, samples.folder))
    stems = set(map(stem_of, samples.files))

    def is_mask(file: str) -> bool:
        if masks != images:
            return images in masks.parents and masks in (images / file).parents
        stem = stem_of(file)
        return any(stem[:cut] in stems for cut, letter in enumerate(stem) if letter in "-_. ")

    return samples.in_order([index for index, file in enumerate(samples.files) if not is_mask(file)])


def _opened(samples: Samples, options: MaskOptions, workers: int) -> MaskSource:
    place, size_of = options.place, cache(partial(_size_or_none, samples))
    names = list_files(place) if place.is_dir() else []
    pictures = [name for name in names if name.lower().endswith((*EXTENSIONS, ".npy"))]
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
    if (folders := _class_folders(samples, pictures)) and not options.classes:
        own = {name: [each for each in pictures if each.startswith(f"{name}/")] for name in folders}
        return class_folders(
            {name: paired(samples, place, own[name], options.ending) for name in folders}, size_of, workers
        )
    given = parse_classes(options.classes) if options.classes else None
    return file_masks(paired(samples, place, pictures, options.ending), place, given, workers)


def _class_folders(samples: Samples, pictures: list[str]) -> list[str]:
    """The masks' folders, if each is a class's: the images have no such folders, and two hold a mask of one name."""
    folders = sorted({name.partition("/")[0] for name in pictures if "/" in name})
    of_images = {folder for file in samples.files for folder in file.split("/")[:-1]}
    names = [stem_of(name.partition("/")[2]) for name in pictures]
    are_classes = not of_images.intersection(folders) and not any(map(role_of, folders)) and all(names)
    return folders if are_classes and len(folders) > 1 and len(set(names)) < len(names) else []


def _size_or_none(samples: Samples, index: int) -> Size | None:
    with suppress(UnreadableImage, OSError):  # It is named when it is packed.
        return upright_size(samples.path(index), Packing())
    return None
