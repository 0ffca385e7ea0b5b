"""Cells that hold several labels: `Elm|Oak`, `rust scab`, or `["a", "b"]`."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise

from dualtrain.data.tables.json_lines import as_cell

SEPARATORS = ("|", ";", "\n", "\t", ",")
"""The first that a column holds is taken, since a label between bars may hold a comma."""
_INSIDE_LABELS_TOO = ("+", "/", "&")
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")


def split_cells(cells: list[str], separator: str) -> list[list[str]]:
    return [[part.strip() for part in cell.split(separator) if part.strip()] for cell in cells]


def read_lists(cells: list[str]) -> tuple[list[list[str]], str]:
    """The labels in each of a column's distinct cells, and what to write between predicted ones."""
    if are_lists(cells):
        lists = [_items(cell.strip()) if _is_bracketed(cell) else split_cells([cell], "|")[0] for cell in cells]
        return lists, "|" if any(" " in label for labels in lists for label in labels) else " "
    if separator := joining_mark(cells, SEPARATORS, evident=False) or joining_mark(cells, _INSIDE_LABELS_TOO):
        return split_cells(cells, separator), separator
    return _phrases(split_cells(cells, " ")), " "


def are_lists(cells: list[str]) -> bool:
    """Whether the cells are lists as a program prints them, perhaps beside a bare cell such as `No Finding`."""
    bracketed = [cell.strip() for cell in cells if _is_bracketed(cell)]
    return bool(bracketed) and (len(bracketed) == len(cells) or any(cell[1] in "'\"" for cell in bracketed))


def _is_bracketed(cell: str) -> bool:
    return cell.strip()[:1] + cell.strip()[-1:] in ("[]", "()", "{}")


def joining_mark(
    cells: list[str], marks: tuple[str, ...] = SEPARATORS + _INSIDE_LABELS_TOO, evident: bool = True
) -> str | None:
    """The mark that joins the labels in the cells. With `evident`, those labels must also stand alone."""
    alone = set(cells)
    for mark in marks:
        joined = split_cells([cell for cell in cells if mark in cell], mark)
        if any(len(parts) > 1 and alone.issuperset(parts) for parts in joined) if evident else joined:
            return mark
    return None


def _items(cell: str) -> list[str]:
    """Of a list as JSON, Python or NumPy prints it."""
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(cell), list):
            return [text for item in items if (text := as_cell(item).strip())]
    inner = cell[1:-1]
    if quoted := _QUOTED.findall(inner):
        return [text for pair in quoted if (text := "".join(pair).strip())]
    return split_cells([inner], joining_mark([inner], SEPARATORS, evident=False) or " ")[0]


def _phrases(lists: list[list[str]]) -> list[list[str]]:
    """Words that only ever stand side by side, as in Bare Ground, are one label."""
    after, before = defaultdict(set), defaultdict(set)
    for words in lists:
        for word, following in zip(["", *words], [*words, ""], strict=True):
            after[word].add(following)
            before[following].add(word)
    phrases: list[list[str]] = []
    for words in lists:
        phrases.append(words[:1])
        for word, following in pairwise(words):
            if len(after[word]) == len(before[following]) == 1 and not (word.isdecimal() and following.isdecimal()):
                phrases[-1][-1] += f" {following}"
            else:
                phrases[-1].append(following)
    return phrases
