"""The table of predictions: `id`, `prediction`, and then the scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

LEADING_COLUMNS = ("id", "prediction")


@dataclass(frozen=True)
class Predictions:
    ids: Sequence[str]
    predictions: Sequence[str | None]
    """None for a sample that could not be read."""
    names: Sequence[str]
    scores: np.ndarray
    """[ids, names], with NaN for such a sample."""
    by_target: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    """A multi-target task's predictions, which also get a column each."""

    @classmethod
    def joined(cls, tables: list["Predictions"], order: np.ndarray) -> "Predictions":
        """The rows of all tables, in this order."""

        def column(pieces: list[Sequence[str | None]]) -> list[str]:
            return np.concatenate([np.array(piece, object) for piece in pieces])[order].tolist()

        return cls(
            column([table.ids for table in tables]),
            column([table.predictions for table in tables]),
            tables[0].names,
            np.vstack([table.scores for table in tables])[order],
            {name: column([table.by_target[name] for table in tables]) for name in tables[0].by_target},
        )

    def to_arrow(self) -> pa.Table:
        """What could not be predicted is null."""
        columns = dict(zip(LEADING_COLUMNS, (self.ids, self.predictions), strict=True))
        for name, column in zip(self.names, self.scores.T, strict=True):
            columns[f"score_{name}"] = pa.array(column, from_pandas=True)
        return pa.table(columns | {f"prediction_{name}": each for name, each in self.by_target.items()})


NO_PREDICTIONS = Predictions([], [], [], np.empty((0, 0)))


def check_score_names(predictions: Predictions, names: Sequence[str]) -> None:
    if list(predictions.names) != list(names):
        raise ValueError("columns are missing or have moved")


def where_scored(scores: np.ndarray, texts: Sequence[str]) -> list[str | None]:
    """The texts, with None for each sample that has no scores."""
    return [None if blank else text for text, blank in zip(texts, np.isnan(scores).all(1).tolist(), strict=True)]
