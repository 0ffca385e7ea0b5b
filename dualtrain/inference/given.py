"""The images and columns that a program hands over, as samples."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from dualtrain.data.tables.parquet import as_columns
from dualtrain.dataframes import Frame, as_arrow, is_frame
from dualtrain.errors import UserError
from dualtrain.images.held import as_file
from dualtrain.packing.samples import Samples

SAMPLE = "item of the list"
"""The column that tells which images form one sample."""


def given_samples(
    images: Iterable[Any], table: Frame | Mapping[str, Sequence[Any]] | None, bags: bool, any_array: bool = False
) -> Samples:
    items = _listed(images, "Give a list of images, also for one: model([image]).")
    remedy = "This run takes several views as one sample, so give a list for each: model([[left, right]])."
    pairs = [(row, image) for row, item in enumerate(items) for image in (_listed(item, remedy) if bags else [item])]
    files = [as_file(image, f"Image {place}", any_array) for place, (_, image) in enumerate(pairs)]
    owners, names = [row for row, _ in pairs], list(map(str, files))
    columns = _columns(table, len(items)) | ({SAMPLE: list(map(str, range(len(items))))} if bags else {})
    cells = {name: [column[row] for row in owners] for name, column in columns.items()}
    rows = None if table is None else [row + 1 for row in owners]
    return Samples(Path(), names, names, cells, rows=rows, held=dict(enumerate(files)))


def _listed(images: Any, remedy: str) -> list[Any]:
    """An array counts as a list only with four axes. With three, it could be one colour image or many grey ones."""
    is_one = isinstance(images, str | bytes | PathLike | Image.Image) or not isinstance(images, Iterable)
    if is_one or is_frame(images) or (isinstance(images, np.ndarray) and images.ndim in (2, 3)):
        raise UserError(remedy)
    if not (items := list(images)):
        raise UserError("The list of images is empty.")
    return items


def _columns(table: Frame | Mapping[str, Sequence[Any]] | None, count: int) -> dict[str, list[str]]:
    if table is None:
        return {}
    try:
        given = as_arrow(table) if is_frame(table) else pa.table(dict(table))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UserError(f"table must be a frame, or a list of cells for each column: {error}") from None
    if len(given) != count:
        raise UserError(f"table has {len(given)} rows for {count} images. Give one for each.")
    return as_columns(Path("table"), given)
