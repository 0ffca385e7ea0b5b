"""Masks as run-length codes in a table: pairs of a first pixel and a length, as Kaggle's competitions give them."""

import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from dualtrain.console import warn
from dualtrain.data.roles import words_of
from dualtrain.data.tables.table import Table
from dualtrain.errors import UserError, quoted
from dualtrain.images.masks import RunOrder
from dualtrain.packing.masks.source import FOREGROUND, Mask, MaskSource, Size, of_shapes, places_of
from dualtrain.packing.samples import Samples

_CODE = re.compile(r"\[?\s*\d+(?:[\s,]+\d+)+\s*\]?")
_EMPTY = ("", "-1", "nan", "na", "none", "null", "[]")
_CLASS_WORDS = {"class", "classid", "category", "label", "type", "organ"}
_IMAGE_WORDS = {"image", "imageid", "img", "file", "filename", "path", "name"}
_TRIED = 50
_CUT_LENGTHS = range(32_758, 32_768)
"""Excel keeps only so many characters of a cell."""


def run_length_masks(
    table: Table, samples: Samples, size_of: Callable[[int], Size | None], order: RunOrder | None
) -> MaskSource:
    """A row holds an image's name, its code, and perhaps a class. An image may have several rows."""
    coded = [name for name, cells in table.columns.items() if _holds_codes(cells)]
    if len(coded) != 1:
        found = f"{quoted(coded)} may all be codes: keep one" if coded else "no column holds such codes as `1 3 10 5`"
        raise UserError(f"--masks {table.path} must hold run-length codes, and {found}.")
    others = {name: cells for name, cells in table.columns.items() if name != coded[0]}
    named = {name: places_of(cells, samples, table.path) for name, cells in others.items()}
    if not any(named.values()):
        raise UserError(f"No column of {table.path} names the images, as in {samples.ids[0]}.")
    key = _image_column(named, table)
    if max(map(len, table.columns[coded[0]])) in _CUT_LENGTHS:
        warn(f"The longest codes in {table.path} fill a cell of Excel, which may have cut them. Use the original file.")
    kinds = [name for name in others if name != key and _CLASS_WORDS & set(words_of(name))]
    if len(kinds) > 1:
        raise UserError(f"In {table.path}, the class may be {' or '.join(kinds)}. Keep one of those columns.")
    labels = [cell.strip() for cell in others[kinds[0]]] if kinds else [FOREGROUND] * len(table.rows)
    runs: dict[int, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    for row, name, label, cell in zip(table.rows, others[key], labels, table.columns[coded[0]], strict=True):
        if name in named[key]:
            own = runs[named[key][name]]
            if len(code := _parsed(cell, f"{table.path}, row {row}")):
                own[label or FOREGROUND].append(code)
    classes = sorted({label for own in runs.values() for label in own})
    if not classes:
        raise UserError(f"Every code in {table.path} for these images is empty, so there is nothing to learn.")
    first = min(1, *(int(code[0, 0]) for own in runs.values() for codes in own.values() for code in codes))

    def drawn(index: int, size: Size, order: RunOrder) -> np.ndarray:
        planes = np.zeros((len(classes), size[0] * size[1]), np.uint8)
        for plane, label in zip(planes, classes, strict=True):
            for start, length in (run for code in runs.get(index, {}).get(label, ()) for run in code.tolist()):
                if start - first + length > len(plane):
                    raise UserError(
                        f"A code of {samples.ids[index]} in {table.path} runs past its {size[0]}x{size[1]} px. The "
                        "codes are for images of another size."
                    )
                plane[start - first : start - first + length] = 1
        return planes.reshape(-1, *size) if order == "rows" else planes.reshape(-1, *size[::-1]).transpose(0, 2, 1)

    sizes = {index: size for index in [at for at, own in runs.items() if own][:_TRIED] if (size := size_of(index))}
    chosen = order or _evident_order(drawn, sizes, table)

    def planes(index: int, size: Size) -> Mask:
        mask = drawn(index, size, chosen)
        return lambda rectangle: mask[(slice(None), *rectangle.slices)]

    return of_shapes(classes, np.isin(np.arange(len(samples)), list(runs)), planes, size_of, run_order=chosen)


def _image_column(named: dict[str, dict[str, int]], table: Table) -> str:
    """Where the images are numbered, so may be the rows and the classes. The heading then decides."""
    most = max(map(len, named.values()))
    columns = [name for name, places in named.items() if 2 * len(places) > most]
    for words in (_IMAGE_WORDS, {"id"}):
        columns = [name for name in columns if words & set(words_of(name))] or columns
    columns = [name for name in columns if not _CLASS_WORDS & set(words_of(name))] or columns
    if len({tuple(map(named[name].get, table.columns[name])) for name in columns}) > 1:
        raise UserError(f"In {table.path}, {' or '.join(map(repr, columns))} may name the image. Keep one of them.")
    return columns[0]


def _holds_codes(cells: list[str]) -> bool:
    filled = [cell.strip() for cell in cells if cell.strip().casefold() not in _EMPTY]
    return bool(filled) and all(map(_CODE.fullmatch, filled))


def _parsed(cell: str, where: str) -> np.ndarray:
    """[runs, 2]"""
    numbers = [] if cell.strip().casefold() in _EMPTY else re.findall(r"\d+", cell)
    if len(numbers) % 2 or any(len(each) > 12 for each in numbers):
        raise UserError(f"{where}: a code must be pairs of a first pixel and a length.")
    code = np.array(numbers, np.int64).reshape(-1, 2)
    if (code[1:, 0] < code[:-1].sum(1)).any():
        raise UserError(
            f"{where}: a run starts before the last has ended. If each start counts from the run before, convert "
            "them to count from the image's first pixel."
        )
    return code


def _evident_order(
    drawn: Callable[[int, Size, RunOrder], np.ndarray], sizes: dict[int, Size], table: Table
) -> RunOrder:
    """In the wrong order, the masks of an oblong image fall into stripes. Those of a square one are only mirrored."""
    orders: tuple[RunOrder, RunOrder] = ("columns", "rows")
    edges = [0, 0]
    for index, size in [each for each in sizes.items() if each[1][0] != each[1][1]][:8]:
        for place, order in enumerate(orders):
            mask = drawn(index, size, order)
            edges[place] += sum(int(np.count_nonzero(np.diff(mask, axis=axis))) for axis in (1, 2))
    if 1.5 * min(edges) < max(edges):
        return orders[edges.index(min(edges))]
    raise UserError(
        f"The codes in {table.path} may count the pixels down the columns, as most of Kaggle's do, or along the rows. "
        "Give --run-order columns or --run-order rows, and check the result with `dualtrain inspect --sheet`."
    )
