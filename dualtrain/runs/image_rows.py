"""Tables with a row for each image of each bag."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from dualtrain.data.views import BagFile
from dualtrain.images.settings import Packing
from dualtrain.recipe.task import TaskSection
from dualtrain.system.outputs import RUN, replacing
from dualtrain.tasks.vector import VectorTask


def images_file(predictions: Path) -> Path:
    """Where the rows of the images go, beside those of the bags."""
    return predictions.with_name(f"{predictions.name.removesuffix('.csv')}.images.csv")


def join_tables(files: list[Path], path: Path) -> None:
    """Write the folds' tables, which have one header, one after the other."""
    with replacing(path, RUN) as partial, partial.open("wb") as joined:
        for number, file in enumerate(files):
            content = file.read_bytes()
            joined.write(content.partition(b"\r\n")[2] if number else content)


def image_rows(packing: Packing, ids: Sequence[str], bags: Sequence[list[BagFile]]) -> pa.Table:
    """The columns that say which image a row is. A file that could not be read has one row, without a place."""
    rows = [
        (
            sample,
            file.name,
            number + 1 if file.images else None,
            *(file.corners[number] if file.corners else [None] * 2),
        )
        for sample, files in zip(ids, bags, strict=True)
        for file in files
        for number in range(max(1, file.images))
    ]
    place = "frame" if packing.frames else "patch"
    table = pa.table(dict(zip(("id", "image", place, "x", "y"), zip(*rows, strict=True), strict=True)))
    return table.select(["id", "image", *(("x", "y") if packing.tiling else (place,) if packing.splits_files else ())])


def by_row(bags: Sequence[list[BagFile]], values: np.ndarray) -> np.ndarray:
    """From [bags, views, ...] to the rows of `image_rows`, with NaN for a file that could not be read."""
    counts = np.array([sum(file.images for file in files) for files in bags])
    was_read = [bool(file.images) for files in bags for file in files for _ in range(max(1, file.images))]
    rows = np.full((len(was_read), *values.shape[2:]), np.nan, values.dtype)
    rows[was_read] = values[np.arange(values.shape[1]) < counts[:, None]]
    return rows


def image_predictions(task: VectorTask, rows: pa.Table, scores: np.ndarray) -> pa.Table:
    """`image_rows`, and then the columns of predictions.csv."""
    predicted = task.predictions(TaskSection(), [""] * len(rows), scores, 0.5).to_arrow().drop_columns("id")
    return pa.table([*rows.columns, *predicted.columns], [*rows.column_names, *predicted.column_names])
