"""`--like`: the rows and columns of a competition's sample submission."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pyarrow as pa

from dualtrain.console import tell
from dualtrain.data.tables.table import FRAME, read_table
from dualtrain.dataframes import Frame, is_frame
from dualtrain.errors import UserError
from dualtrain.images.formats import split_extension
from dualtrain.tasks.predictions import Predictions
from dualtrain.tasks.vector import VectorTask


@dataclass(frozen=True)
class Submission:
    address: str
    header: list[str]
    ids: list[str]

    @classmethod
    def read(cls, source: str | Path | Frame) -> "Submission":
        columns, address = read_table(source).columns, FRAME if is_frame(source) else source
        if len(columns) < 2:
            raise UserError(f"--like {address} needs a column of ids, and at least one to fill in.")
        return cls(str(address), list(columns), next(iter(columns.values())))

    def rows_among(self, ids: Sequence[str]) -> list[int] | None:
        """An id may differ from ours by a file's extension or folders, as long as that leaves one match."""
        for form in (str, _without_extension, _stem):
            places = {form(name): place for place, name in enumerate(ids)}
            for wanted in (self.ids, list(map(form, self.ids))):
                if len(places) == len(ids) and places.keys() >= set(wanted) and len(set(wanted)) == len(set(self.ids)):
                    return [places[name] for name in wanted]
        return None

    def mismatch(self, ids: Sequence[str]) -> UserError:
        known = {*ids, *map(_stem, ids)}
        missing = [name for name in self.ids if name not in known] or self.ids
        return UserError(
            f"--like {self.address} wants {len(missing)} ids that match no one sample, such as {missing[0]}; the "
            f"samples' ids look like {ids[0]}. Check --input, or give --pool-by."
        )

    def sources(self, task: VectorTask, thresholded: bool) -> list[int | str | None]:
        """What fills each column: the place of a score, the name of a target, or None for the prediction."""
        wanted, columns = self.header[1:], list(task.subtasks)
        targets, places = _matching(wanted, columns), _matching(wanted, task.names)
        if None not in targets:
            return [columns[place or 0] for place in targets]
        if len(wanted) == 1 and (task.averages_scores or places[0] is None):
            with suppress(LookupError):
                return [task.submitted(places[0], thresholded)]
        unknown = [name for name, place in zip(wanted, places, strict=True) if place is None]
        if unknown or not task.averages_scores:
            known = ", ".join((columns or task.names)[:10])
            raise UserError(
                f"--like {self.address} has a column {(unknown or wanted)[0]}, and the run predicts {known}."
            )
        return list(places)

    def filled(self, table: Predictions, rows: list[int], sources: list[int | str | None]) -> pa.Table:
        if left := len(table.ids) - len(set(rows)):
            tell([], [f"{left} of the {len(table.ids)} predictions have no row in {self.address}, and were left out."])
        texts: dict[str | None, Sequence[str | None]] = {None: table.predictions} | dict(table.by_target)
        columns = [
            pa.array(table.scores[rows, at], from_pandas=True)
            if isinstance(at, int)
            else [texts[at][row] for row in rows]
            for at in sources
        ]
        return pa.table([self.ids, *columns], self.header)


def _matching(columns: list[str], names: list[str]) -> list[int | None]:
    """Each column's place among the names. Letter case is ignored only where it tells none of either apart."""
    exact = {name: place for place, name in enumerate(names)}
    in_names, in_columns = Counter(map(str.casefold, names)), Counter(map(str.casefold, columns))
    folded = {name.casefold(): place for name, place in exact.items()}
    folded = {name: place for name, place in folded.items() if in_names[name] == in_columns[name] == 1}
    return [exact.get(column, folded.get(column.casefold())) for column in columns]


def _without_extension(name: str) -> str:
    return split_extension(name)[0]


def _stem(name: str) -> str:
    return _without_extension(PurePosixPath(name).name)
