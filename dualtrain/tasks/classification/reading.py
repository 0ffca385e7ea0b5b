"""Cells as classes: found in the cells themselves, or in terms of classes that a recipe or a run has already."""

import numpy as np

from dualtrain.data.class_names import find_names, in_order, read_classes, spellings
from dualtrain.data.presence import read_presence
from dualtrain.data.tables.cells import categories, refuse_blanks
from dualtrain.data.tables.numbers import number, numbers, read_numbers
from dualtrain.errors import UserError, quoted
from dualtrain.tasks.base import INPUT, LabelColumns
from dualtrain.tasks.classification.label_lists import are_lists, read_lists, split_cells

MAX_DENSE_CELLS = 200_000_000


def one_column(columns: LabelColumns, kind: str) -> str:
    if len(columns.names) > 1:
        raise UserError(f"{columns.key}: a {kind} task takes one column, not {', '.join(columns.names)}.")
    return columns.names[0]


def found_classes(columns: LabelColumns) -> tuple[list[str], np.ndarray]:
    """The classes of one column, and each sample's place among them."""
    (column,) = columns.names
    names, codes = read_classes(columns.table.column(column))
    if len(names) < 2:
        refuse_blanks(columns.table, codes < 0, column, columns.key)
        raise UserError(f"{columns.key}: every sample's {column} is {quoted(names)}; training needs two classes.")
    return names, np.where(codes < 0, np.nan, codes).astype(np.float32)[:, None]


def known_classes(columns: LabelColumns, column: str, names: list[str], takes_new: bool = False) -> np.ndarray:
    """Each sample's place among the names. With `takes_new`, any other class is -1."""
    cells, codes = categories(columns.table.column(column))
    places = find_names(cells, names) if takes_new else _places(cells, names, column, columns.key)
    return np.array([*places, np.nan], np.float32)[codes, None]


def one_hot(codes: np.ndarray, size: int) -> np.ndarray:
    """A blank cell's row is NaN."""
    return np.where(codes[:, None] < 0, np.float32(np.nan), codes[:, None] == np.arange(size))


def shares(columns: LabelColumns) -> np.ndarray:
    """[samples, columns] of yes and no as 1 and 0, or of the numbers between."""
    return np.stack([_shares_of(columns, name) for name in columns.names], 1)


def soft_labels(columns: LabelColumns) -> np.ndarray:
    """Shares that add up to 1."""
    values = shares(columns)
    totals = values.sum(1, keepdims=True)
    if len(wrong := np.flatnonzero(np.abs(totals - 1) > 0.05)):
        raise UserError(
            f"{columns.key}: {', '.join(columns.names)} add up to {totals[wrong[0], 0]:g} for "
            f"{columns.table.ids[wrong[0]]}, and soft labels must add up to 1. Mend that, or set task.kind=multilabel."
        )
    return values / totals


def found_pair(columns: LabelColumns, positive: str | None) -> tuple[list[str], np.ndarray]:
    """The negative and the positive class of one column, and each sample's share of the positive one."""
    names, codes = read_classes(columns.table.column(columns.names[0]))
    if found := _yes_or_no(names, codes, positive):
        return found
    names, places = found_classes(columns)
    parsed = read_numbers(names)
    numeric = positive is None and all(value is not None and not (value < 0 or value > 1) for value in parsed)
    if numeric and len(set(filter(lambda value: value == value, parsed))) > 1:
        return names if parsed == [0, 1] else ["0", "1"], shares(columns)
    if len(names) != 2 or positive not in (None, *names):
        need = "two classes, or numbers from 0 to 1" if len(names) != 2 else f"task.positive {positive!r} among them"
        raise UserError(f"{columns.key}: {columns.names[0]} holds {quoted(names)}, and a binary task needs {need}.")
    values = places.astype(np.float64)
    return (names[::-1], 1 - values) if positive == names[0] else (names, values)


def known_pair(columns: LabelColumns, names: list[str]) -> np.ndarray:
    """Where the two classes mean no and yes, so do other spellings, and the numbers between 0 and 1."""
    if (meanings := read_presence(names)) in ([0, 1], [1, 0]):
        cells, codes = categories(columns.table.column(columns.names[0]))
        if (values := _presences(cells, codes)) is None and all(number(cell) is not None for cell in cells):
            values = shares(columns)[:, 0]
        if values is not None:
            return (values if meanings == [0, 1] else 1 - values)[:, None]
    return known_classes(columns, columns.names[0], names)


def found_lists(columns: LabelColumns) -> tuple[list[str], str, np.ndarray]:
    """The labels in cells such as `rust scab`, their separator, and each sample's. A blank cell has no label."""
    (cells, codes), separator = categories(columns.table.column(columns.names[0])), columns.settings.separator
    lists, separator = read_lists(cells) if separator is None else (split_cells(cells, separator), separator)
    spelling = spellings({name for labels in lists for name in labels})
    names = in_order(set(spelling.values()))
    if not names or len(names) * len(codes) > MAX_DENSE_CELLS:
        raise UserError(
            f"{columns.key} holds {len(names)} labels for {len(codes)} samples; from 1 to {MAX_DENSE_CELLS:,} pairs of "
            "them are possible. Check task.separator."
        )
    places = {name: place for place, name in enumerate(names)}
    return names, separator, _ticked(lists, {text: places[name] for text, name in spelling.items()}, len(names))[codes]


def known_lists(columns: LabelColumns, names: list[str], separator: str) -> np.ndarray:
    cells, codes = categories(columns.table.column(columns.names[0]))
    known = set(names)
    if are_lists(cells):
        lists = read_lists(cells)[0]
    else:
        lists = [_joined(words, known, separator) for words in split_cells(cells, separator)]
    texts = sorted({name for labels in lists for name in labels})
    places = dict(zip(texts, _places(texts, names, columns.names[0], columns.key), strict=True))
    return _ticked(lists, places, len(names))[codes]


def _ticked(lists: list[list[str]], places: dict[str, int], size: int) -> np.ndarray:
    """A row for each list, and last that of a blank cell."""
    rows = np.zeros((len(lists) + 1, size), np.float32)
    for row, labels in zip(rows, lists, strict=False):
        row[[places[name] for name in labels]] = 1
    return rows


def _joined(words: list[str], known: set[str], separator: str) -> list[str]:
    """A label may hold the separator, as Bare Ground does."""
    labels = []
    while words:
        count = next((count for count in range(len(words), 0, -1) if separator.join(words[:count]) in known), 1)
        labels.append(separator.join(words[:count]))
        words = words[count:]
    return labels


def _presences(names: list[str], codes: np.ndarray) -> np.ndarray | None:
    """Read yes or no as 1 or 0, or return None. In a column that holds only ticks, a blank means no."""
    values = read_presence(names)
    return None if values is None else np.array([*values, 0 if all(values) else np.nan])[codes]


def _yes_or_no(names: list[str], codes: np.ndarray, positive: str | None) -> tuple[list[str], np.ndarray] | None:
    """Each class is called as its first spelling."""
    meanings, values = read_presence(names), _presences(names, codes)
    if meanings is None or values is None or not {0, 1} <= set(values.tolist()):
        return None
    classes = [names[meanings.index(0)] if 0 in meanings else "0" if names == ["1"] else "no", names[meanings.index(1)]]
    if positive is not None and positive not in names:
        return None
    flipped = positive is not None and not meanings[names.index(positive)]
    return classes[::-1] if flipped else classes, (1 - values if flipped else values)[:, None]


def _shares_of(columns: LabelColumns, name: str) -> np.ndarray:
    table, key = columns.table, columns.key
    if (present := _presences(*categories(table.column(name)))) is not None:
        return present
    values = numbers(table, name, key, "Write 1 and 0, or yes and no.")
    if len(wrong := np.flatnonzero((values < 0) | (values > 1))):
        raise UserError(
            f"{key}: {name} is {values[wrong[0]]:g} for {table.ids[wrong[0]]}, and must lie from 0 to 1. "
            "Mend it, say what it stands for in data.label_map, or choose another task.kind."
        )
    return values


def _places(texts: list[str], names: list[str], column: str, key: str) -> list[int]:
    places = find_names(texts, names)
    if not (unknown := [text for text, place in zip(texts, places, strict=True) if place < 0]):
        return places
    if key == INPUT:
        raise UserError(
            f"{key}: column {column} holds {quoted(unknown)}, and the run knows only {quoted(names)}. Write the "
            "labels as they were in training, or leave those rows out."
        )
    raise UserError(
        f"{key}: column {column} holds {quoted(unknown)}, and the recipe's classes are {quoted(names)}. List "
        "them too, rename them in data.label_map, or leave their rows out with data.where."
    )
