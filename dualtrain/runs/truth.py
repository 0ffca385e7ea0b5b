"""truth.parquet: the labels and groups of a run's validation samples. With it, `evaluate` needs no data."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dualtrain.data.tables.cells import Columns, groups
from dualtrain.errors import UserError
from dualtrain.evaluation.cases import Cases
from dualtrain.recipe.schema import Recipe
from dualtrain.runs.folder import RunFolder
from dualtrain.system.outputs import replacing
from dualtrain.tasks.labels import Labels

FORMAT, VERSION = b"dualtrain-truth", 2


class Truth(NamedTuple):
    cases: Cases
    readable: np.ndarray
    held_out: np.ndarray | None = None
    """With `train.final_weights=best`: each sample's scores at the epoch that was best on the other samples."""


def cases_of(table: Columns, samples: np.ndarray, truth: np.ndarray, group: str | None, pool_by: list[str]) -> Cases:
    """The `Cases` of one fold. `truth` is that of the `samples`."""
    blank = pools = np.full(len(samples), "", object)
    if pool_by and len(samples):
        groups(table, pool_by, "task.pool_by", samples)  # Which refuses blank cells.
        cells = zip(*(table.column(name).take(samples).to_pylist() for name in pool_by), strict=True)
        pools = np.array(["\t".join(row) for row in cells], object)
    names = np.array(table.column(group).take(samples).to_pylist(), object) if group else blank
    ids = np.array(table.ids.take(samples).to_pylist(), object)
    return Cases(ids, samples, truth.astype(np.float64), names, pools, np.zeros(len(samples), int))


def validated_cases(recipe: Recipe, table: Columns, labels: Labels) -> Cases:
    truth = labels.task.held_out_truth(labels.truth[labels.validation], labels.strata[labels.training])
    split = recipe.data.validation
    for group in split.groups if split else ():
        with suppress(UserError):  # Its cells may differ between the views of a sample.
            return cases_of(table, labels.validation, truth, group, recipe.task.pool_by)
    return cases_of(table, labels.validation, truth, None, recipe.task.pool_by)


def write_truth(folder: RunFolder, cases: Cases, readable: np.ndarray, held_out: np.ndarray | None = None) -> None:
    columns = {"id": cases.ids, "sample": cases.samples, "truth": _as_lists(cases.truth)}
    columns |= {"group": cases.groups, "pool": cases.pools, "readable": readable}
    if held_out is not None:
        columns["held_out"] = _as_lists(held_out)
    metadata = {b"format": FORMAT, b"version": str(VERSION), b"run": str(folder.run_id())}
    with replacing(folder.truth_file) as partial:
        pq.write_table(pa.table(columns, metadata=metadata), partial, write_page_checksum=True)


def read_truth(folder: RunFolder) -> Truth:
    """Read a run's truth.parquet. Raises ValueError if the file is damaged, or another run's."""
    try:
        table = folder.read_parquet(folder.truth_file, VERSION)
        truth = _as_array(table["truth"])
        held_out = _as_array(table["held_out"]) if "held_out" in table.column_names else None
        ids, samples, names, pools, readable = (
            table[name].to_numpy() for name in ("id", "sample", "group", "pool", "readable")
        )
    except (OSError, KeyError, pa.ArrowException) as error:
        raise ValueError(str(error)) from error
    return Truth(Cases(ids, samples, truth, names, pools, np.zeros(len(table), int)), readable, held_out)


def _as_lists(values: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def _as_array(lists: pa.ChunkedArray) -> np.ndarray:
    return lists.combine_chunks().flatten().to_numpy().reshape(len(lists), -1)
