"""Which rows `predict` writes. All of it is settled before any image is read."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from dualtrain.data.tables.cells import Columns, groups
from dualtrain.errors import UserError
from dualtrain.inference.submission import Submission


@dataclass(frozen=True)
class Rows:
    ids: list[str]
    pools: np.ndarray | None = None
    """Each sample's row, if several samples share one."""
    chosen: list[int] | None = None
    """For each row of the submission, one of ours."""


def choose_rows(source: Columns, pool_by: list[str], like: Submission | None, run_pool_by: list[str] | None) -> Rows:
    """A submission's ids are those of the column that it names, of the samples, or of the run's own pools."""
    rows = _pooled(source, pool_by) if pool_by else Rows(source.ids.to_pylist())
    if like is None:
        return rows
    options = [rows]
    if not pool_by and run_pool_by is not None:
        with suppress(UserError):  # First, since patients and images may be numbered alike.
            options.insert(0, _pooled(source, like.header[:1]))
        with suppress(UserError):
            options += [_pooled(source, run_pool_by)] if run_pool_by else []
    for option in options:
        if (chosen := like.rows_among(option.ids)) is not None:
            return Rows(option.ids, option.pools, chosen)
    raise like.mismatch(rows.ids)


def _pooled(source: Columns, columns: list[str]) -> Rows:
    return Rows(*groups(source, columns, "--pool-by", np.arange(len(source.ids))))
