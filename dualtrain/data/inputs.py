"""Table columns as extra inputs of the model."""

import re
from dataclasses import dataclass, field

import numpy as np

from dualtrain.data.class_names import are_initials, cased_letters, count_names, find_names, look_alikes, spellings
from dualtrain.data.tables.cells import Columns, categories
from dualtrain.data.tables.numbers import BLANK_WORDS, MISSING_MARKS, is_numeric, numbers
from dualtrain.errors import UserError, quoted, suggest

MAX_CATEGORIES = 256
FURTHEST_DEVIATIONS = 10
_WITH_UNIT = re.compile(r"[$\u20ac\u00a3<>~]?\s*[+-]?\d[\d.,]*\s*[^\W\d]{0,4}[%\u20ac\u00b0]?")
_MOST_AMOUNTS_AS_CATEGORIES = 10


@dataclass(frozen=True)
class Input:
    """A category is one-hot, and all zeros if it is blank. A number is standardised, beside a flag for blank."""

    column: str
    categories: list[str] | None = None
    mean: float = 0.0
    spread: float = 1.0
    untrained: list[str] = field(default_factory=list)
    """Rare categories of the run's data that no training sample has. They count as blank, as they did in validation."""

    @property
    def width(self) -> int:
        return 2 if self.categories is None else len(self.categories)

    @property
    def known(self) -> list[str]:
        return [*(self.categories or ()), *self.untrained]

    def encode(self, table: Columns) -> np.ndarray:
        if self.categories is not None:
            texts, codes = categories(table.column(self.column))
            return np.array([*find_names(texts, self.known), -1])[codes, None] == np.arange(self.width)
        values = (numbers(table, self.column, "data.inputs") - self.mean) / self.spread
        values = values.clip(-FURTHEST_DEVIATIONS, FURTHEST_DEVIATIONS)
        return np.stack([np.nan_to_num(values), np.isnan(values)], 1)


def fit_input(table: Columns, name: str, categorical: bool, training: np.ndarray, validation: np.ndarray) -> Input:
    """How a column is encoded. With `categorical`, its cells are categories as they are written."""
    texts, _ = categories(table.column(name).take(training))
    if not (texts := [text for text in texts if categorical or text.casefold() not in MISSING_MARKS]):
        raise UserError(f"data.inputs: {name} is empty for every training sample. Remove it.")
    # A few words among many numbers are a mistake, which `numbers` names.
    filled = [text for text in texts if text.casefold() not in BLANK_WORDS]
    if not categorical and (not filled or 2 * sum(map(is_numeric, filled)) > len(filled)):
        values = numbers(table, name, "data.inputs", "Mend it, or name the column in data.categorical.")[training]
        known = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
        return Input(name, None, float(known.mean()), float(known.std()) or 1.0)
    if not categorical and len(filled) > _MOST_AMOUNTS_AS_CATEGORIES and all(map(_WITH_UNIT.fullmatch, filled)):
        raise UserError(
            f"data.inputs: {name} holds {quoted(filled, 3)}, which are not plain numbers. Write them without their "
            "unit, or name the column in data.categorical."
        )
    spelling = _spellings(table, name, categorical)
    trained = list(dict.fromkeys(spelling[text] for text in texts))
    if len(trained) > MAX_CATEGORIES:
        raise UserError(f"data.inputs: {name} has {len(trained)} categories, and the limit is {MAX_CATEGORIES}.")
    fitted = Input(name, trained, untrained=sorted(set(spelling.values()) - set(trained)))
    held_out = [spelling.get(text) for text in table.column(name).take(validation).to_pylist()]
    if 2 * len(new := [text for text in held_out if text and text not in trained]) > len(held_out):
        raise UserError(
            f"data.inputs: {name} is {quoted(dict.fromkeys(new), 3)} for {len(new):,} of the {len(held_out):,} "
            f"validation samples, and training has only {quoted(trained, 3)}. Spell them alike, or remove that input."
        )
    return fitted


def encode_inputs(table: Columns, inputs: list[Input]) -> np.ndarray | None:
    """The inputs of one model or of several, side by side. A category that none of them knows is refused."""
    for name in dict.fromkeys(each.column for each in inputs if each.categories is not None):
        _refuse_new(table, name, [each.known for each in inputs if each.column == name])
    return np.hstack([each.encode(table) for each in inputs]).astype(np.float32) if inputs else None


def _spellings(table: Columns, name: str, as_written: bool) -> dict[str, str]:
    """For each cell of the column that is no missing value, the category that it stands for."""
    counts = count_names(*categories(table.column(name)))
    if as_written:
        return spellings(counts)
    counts = {text: count for text, count in counts.items() if text.casefold() not in MISSING_MARKS}
    spelling, letters = spellings(counts), cased_letters(counts)
    alike = [group for group in look_alikes(set(spelling.values())) if not letters.issuperset(group)]
    short = [group for group in alike if len(group[0]) <= 2 and not are_initials(counts)]
    if short and (short == alike or any(len(group[0]) == 1 for group in short)):  # Such as the genotypes Aa and AA.
        raise UserError(
            f"data.inputs: {name} holds {quoted(sorted(short[0]))}. If they are one category, mend the table. If "
            "they are not, name the column in data.categorical."
        )
    commonest = {text: max(sorted(group), key=counts.__getitem__) for group in alike for text in group}
    return {text: commonest.get(plain, plain) for text, plain in spelling.items()}


def _refuse_new(table: Columns, name: str, known: list[list[str]]) -> None:
    texts, codes = categories(table.column(name))
    found = np.max([find_names(texts, each) for each in known], 0)
    if new := [at for at, text in enumerate(texts) if found[at] < 0 and text.casefold() not in BLANK_WORDS]:
        text, rows = texts[new[0]], np.flatnonzero(np.isin(codes, new))
        raise UserError(
            f"data.inputs: {name} holds {quoted(texts[at] for at in new)} for {len(rows):,} sample(s), such as "
            f"{table.ids[int(rows[0])]}, and training never saw that category.{suggest(text, known[0])} It saw "
            f"{quoted(known[0])}. Write one of those, or leave the cell blank."
        )
