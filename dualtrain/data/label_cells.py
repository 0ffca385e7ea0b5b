"""Label columns as `data.label_map` and `data.blank_labels` have them read."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dualtrain.data.class_names import cased_letters, count_names
from dualtrain.data.presence import read_presence
from dualtrain.data.tables.cells import Columns, categories
from dualtrain.data.tables.numbers import MISSING_MARKS, is_numeric, number
from dualtrain.errors import UserError, quoted, suggest
from dualtrain.recipe.label_map import BLANK
from dualtrain.recipe.schema import Data
from dualtrain.recipe.values import listed

_MAYBE_MISSING = ("na", "null", "?", "-", "--", "---", "\u2013", "\u2014")
"""These may also be names: of North America, say, or of a handwritten sign."""


@dataclass(frozen=True)
class LabelCells:
    table: Columns
    data: Data
    main: list[str]
    """The columns of the main target, for which the map's plain entries hold."""
    classes: Collection[str] = ()
    """Names that are known to be classes, whatever they look like. A multi-target task's read `column=class`."""
    skips_missing: bool = False
    """Whether a missing value such as #N/A is an unknown label even if `data.blank_labels` refuses those."""

    @property
    def ids(self) -> pa.Array:
        return self.table.ids

    def column(self, name: str) -> pa.Array:
        cells = self.table.column(name)
        texts, codes = categories(cells)
        read = self._mapped(name, texts, codes)
        read |= dict.fromkeys(self._missing(name, [text for text in texts if text not in read]), BLANK)
        if not read:
            return cells
        return pa.array([read.get(text, text) for text in [*texts, BLANK]], cells.type).take(codes % (len(texts) + 1))

    def unknown(self, name: str) -> np.ndarray:
        """A mask of the cells that add no loss and no metric."""
        blank = categories(self.column(name))[1] < 0
        return blank if self._ignores_blanks(name) else blank & (categories(self.table.column(name))[1] >= 0)

    def masked(self, values: np.ndarray) -> np.ndarray:
        """The main target's, with NaN also where a blank would otherwise mean no."""
        if not (self.data.masks_labels or self.skips_missing):
            return values
        unknown = np.stack([self.unknown(name) for name in self.main], 1)
        return np.where(unknown, np.nan, values) if unknown.shape[1] in (1, values.shape[1]) else values

    def idle_entries(self, columns: list[str], images: Columns | None = None) -> Iterator[str]:
        """`columns` are those of all targets. `images` is the table of those in `data.image_label`."""
        tables = dict.fromkeys(map(str.casefold, listed(self.data.image_label or [])), images)
        for key, value in self.data.label_map.items():
            if isinstance(value, dict) and key.casefold() not in map(str.casefold, columns):
                raise UserError(f"data.label_map has a map for {key}, which is no label column.{suggest(key, columns)}")
            names, cells = ([key], list(value)) if isinstance(value, dict) else (self.main, [key])
            own = [(tables.get(name.casefold()) or self.table).column(name) for name in names]
            present = {_form(text) for column in own for text in column.unique().to_pylist()}
            if idle := [cell for cell in cells if _form(cell) not in present]:
                yield f"data.label_map: no cell of {quoted(names, 3)} is {quoted(idle)}. Check its spelling."

    def _is_class(self, name: str, text: str) -> bool:
        return text in self.classes or f"{name}={text}" in self.classes

    def _ignores_blanks(self, name: str) -> bool:
        blanks = [entries[BLANK] for entries in self._maps(name) if BLANK in entries]
        return self.data.blank_labels == "ignore" or blanks[:1] == [BLANK]

    def _maps(self, name: str) -> list[dict[str, str]]:
        """The column's own map, and then the plain entries."""
        given = self.data.label_map
        maps = {key: each for key, each in given.items() if isinstance(each, dict)}
        alike = [each for key, each in maps.items() if key.casefold() == name.casefold() and key not in self.main]
        plain = {cell: value for cell, value in given.items() if isinstance(value, str) and name in self.main}
        return [*([maps[name]] if name in maps else alike), plain]

    def _mapped(self, name: str, texts: list[str], codes: np.ndarray) -> dict[str, str]:
        """The new text of the cells that have an entry. Letter case counts only where it tells two classes apart."""
        if not any(maps := self._maps(name)):
            return {}
        letters, mapped = cased_letters(count_names(texts, codes)), {}
        apart = {text for text in texts if text in letters or self._is_class(name, text)}
        alike: dict[str | float, set[str]] = defaultdict(set)
        for text in texts:
            alike[_form(text)].add(text)
        for entries in reversed(maps):
            by_form: dict[str | float, set[str]] = defaultdict(set)
            for cell, value in entries.items():
                by_form[_form(cell)].add(value)
            for text in [*texts, BLANK]:
                if text in entries and (text in apart or entries.keys() >= alike[_form(text)] > {text}):
                    mapped[text] = entries[text]
                elif text not in apart and (values := by_form.get(_form(text))):
                    if len(values) > 1:
                        raise UserError(f"data.label_map gives two values to one cell, {text!r}. Remove one.")
                    (mapped[text],) = values
        kept = [text for text in texts if text not in mapped]
        spellings = {_form(text): text for text in kept if text not in apart}  # So 1 joins the cells 1.0.
        return {
            text: value if value in kept or self._is_class(name, value) else spellings.get(_form(value), value)
            for text, value in mapped.items()
        }

    def _missing(self, name: str, texts: list[str]) -> list[str]:
        """The cells that stand for a missing value. They are refused wherever a blank one would be."""
        unlisted = [text for text in texts if not self._is_class(name, text)]
        marks = [text for text in unlisted if text.strip().casefold() in MISSING_MARKS and text != "Nan"]
        doubtful = [text for text in unlisted if text.strip().casefold() in _MAYBE_MISSING]
        if doubtful:
            others = [text for text in texts if text not in (*marks, *doubtful)]
            doubtful = [text for text in doubtful if not _belongs_among(text, others)]
            if all(map(is_numeric, others)) or read_presence(others):
                marks, doubtful = marks + doubtful, []
        if doubtful:
            raise UserError(
                f"{self._holds(name, doubtful[0])}, which may be a class or a missing value. If it is a class, list "
                f"all classes in task.classes. If not, set data.label_map={{{doubtful[0]!r}: null}}."
            )
        if marks and name in self.main and not (self.skips_missing or self._ignores_blanks(name)):
            raise UserError(
                f"{self._holds(name, marks[0])}, which stands for a missing value. Fill those cells in, leave their "
                "rows out with data.where, or train on what is known with data.blank_labels=ignore."
            )
        return marks

    def _holds(self, name: str, text: str) -> str:
        rows = np.flatnonzero(np.array(self.table.column(name).to_pylist(), object) == text)
        return f"Column {name} holds {text!r} for {len(rows):,} sample(s), such as {self.ids[int(rows[0])]}"


def _belongs_among(text: str, others: list[str]) -> bool:
    """Whether it is one of a kind: `-` for no beside a tick, `?` among other signs, or `na` among syllables."""
    if text.isalpha():
        return text in ("na", "Na") and sum(len(other) == 2 and other.isalpha() for other in others) > 1
    if text == "-" and (meanings := read_presence(others)) and all(meanings):
        return True
    return any(not any(map(str.isalnum, other)) for other in others)


def _form(cell: str | None) -> str | float:
    """-1 and -1.0 are one cell, and so are Yes and yes."""
    text = (cell or BLANK).strip().casefold()
    value = number(text)
    return text if value is None or value != value else value
