"""pandas and Polars frames, in and out. Neither library is imported unless it is asked for."""

import importlib
from abc import ABC, abstractmethod
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from dualtrain.errors import UserError
from dualtrain.notebook_display import MOST_COLUMNS, MOST_ROWS, Shown, table_html

if TYPE_CHECKING:
    import pyarrow as pa

Frame = Any
"""A DataFrame of pandas or of Polars."""


def is_frame(value: object) -> bool:
    return any(
        kind.__name__ == "DataFrame" and kind.__module__.partition(".")[0] in ("pandas", "polars")
        for kind in type(value).__mro__
    )


def as_arrow(frame: Frame) -> "pa.Table":
    """An index of pandas becomes a column, unless it only counts the rows."""
    import pyarrow as pa

    try:
        if hasattr(frame, "to_arrow"):
            return frame.to_arrow()
        frame = frame.rename(columns=str)
        if frame.index.name is not None:
            frame = frame.reset_index(drop=frame.index.name in frame.columns)
        for name in frame.columns[frame.dtypes == "object"]:
            frame[name] = frame[name].map(_as_cell, na_action="ignore")
        return pa.Table.from_pandas(frame)
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise UserError(f"The frame is not a table of text and numbers: {error}") from None


def _as_cell(value: object) -> object:
    """Arrow takes neither a Path, nor a column that mixes numbers and text."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, PathLike):
        return fspath(value)
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


class Tabular(Shown, ABC):
    """A result with rows."""

    @abstractmethod
    def to_arrow(self) -> "pa.Table": ...

    def _repr_html_(self) -> str:
        table = self.to_arrow()
        rows = zip(*(column.to_pylist() for column in table.slice(0, MOST_ROWS).columns[:MOST_COLUMNS]), strict=True)
        return table_html(table.column_names, rows, len(table))

    def to_pandas(self) -> Frame:
        _library("pandas")
        return self.to_arrow().to_pandas()

    def to_polars(self) -> Frame:
        return _library("polars").from_arrow(self.to_arrow())


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UserError(f"to_{name} needs that library. Run: pip install {name}") from None
