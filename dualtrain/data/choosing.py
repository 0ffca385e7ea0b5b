"""`data.where`: the rows that a recipe keeps."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dualtrain.data.tables.cells import categories
from dualtrain.data.tables.numbers import numbers
from dualtrain.errors import UserError, quoted, shortened, suggest
from dualtrain.recipe.where import Condition


@dataclass(frozen=True)
class _Images:
    ids: pa.Array
    column: Callable[[str], pa.Array]


def chosen_rows(
    where: dict[str, Condition], ids: pa.Array, column: Callable[[str], pa.Array], notes: list[str]
) -> np.ndarray:
    """A mask of the rows that meet every condition."""
    kept = np.ones(len(ids), bool)
    for name, condition in where.items():
        values, codes = categories(column(name))
        if condition.only:
            kept &= np.isin(codes, _places(condition.only, values, name))
        if condition.without:
            kept &= ~np.isin(codes, _places(condition.without, values, name))
        if condition.min is not None or condition.max is not None:
            found = numbers(_Images(ids, column), name, "data.where")
            kept &= found >= (-np.inf if condition.min is None else condition.min)
            kept &= found <= (np.inf if condition.max is None else condition.max)
    if not kept.any():
        raise UserError("data.where leaves no row. Loosen it.")
    if where and kept.all():
        notes.append("data.where has no effect, since every row meets it.")
    return kept


def _places(wanted: list[str], values: list[str], name: str) -> list[int]:
    """A cell that no row has is most likely mistyped."""
    places = {text: place for place, text in enumerate(values)} | {"": -1}
    found = []
    for text in wanted:
        alike = [other for other in values if other.casefold() == text.casefold()]
        meant = alike if text in ("true", "false") else [each for each in (text, f"{text}.0") if each in places]
        if not text:  # pandas and R write a missing value so.
            meant += [other for other in values if other in ("NA", "N/A", "NaN", "nan", "null", "NULL")]
        if not meant:
            raise UserError(
                f"data.where: no row's {name} is {shortened(text)!r}.{suggest(text, values)} It holds "
                f"{quoted(values, 10)}."
            )
        missed = [other for other in alike if other not in (*meant, *wanted)]
        if missed and len(text) > 1:  # A lone letter's case may tell two classes apart.
            raise UserError(
                f"data.where: {text!r} does not match {quoted(missed)}, which {name} also holds. List both, or mend "
                "the table."
            )
        found += [places[each] for each in meant]
    return found
