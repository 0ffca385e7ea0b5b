"""Which rows `predict` writes. All of it is settled before any image is read."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from dualtrain.data.cells import Columns, groups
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
    """Ids that the samples lack may be those of groups: by a column of that name, or as the run pooled."""
    rows = _pooled(source, pool_by) if pool_by else Rows(source.ids.to_pylist())
    if like is None:
        return rows
    options = [rows]
    for columns in () if pool_by or run_pool_by is None else filter(None, (like.header[:1], run_pool_by)):
        with suppress(UserError):
            options.append(_pooled(source, columns))
    for option in options:
        if (chosen := like.rows_among(option.ids)) is not None:
            return Rows(option.ids, option.pools, chosen)
    raise like.mismatch(rows.ids)


def _pooled(source: Columns, columns: list[str]) -> Rows:
    return Rows(*groups(source, columns, "--pool-by", np.arange(len(source.ids))))
