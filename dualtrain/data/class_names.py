"""The names of classes and categories: which spellings are one name, and in what order the names stand."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from dualtrain.data.tables.cells import categories
from dualtrain.data.tables.numbers import BLANK_WORDS, number, read_numbers

# A hyphen is a minus sign only where it does not join two words, as it does in grade-2.
_NUMBER_IN_A_NAME = re.compile(r"((?:(?<![^\W_])-)?\d+(?:\.\d+)?)")
_ABBREVIATIONS = (set("mfwdoux"), set("ynu"), set("tf"), set("lrb"))
"""Initials of sexes, answers, truth values and sides, whose letter case means nothing."""
_PAIRS_OF_AN_ALPHABET, _RAREST_CASE = 5, 0.25


def plain_form(name: str) -> str:
    """The name without what no writer means: repeated spaces, how an accent is stored, and the `.0` of `1.0`."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(unicodedata.normalize("NFC", name).split()))


def loose_form(name: str) -> str | float:
    """What is left of a name without its letters' case and width, its words' separators, and a number's form."""
    name = re.sub(r"[\u200b\ufeff\u00ad]|(?<=[^\W\d]{2})\.$", "", unicodedata.normalize("NFKC", plain_form(name)))
    if "." in name and (value := number(name)) is not None:
        return value
    return re.sub(r"(?<=\w)[-_](?=\w)", " ", name.casefold())


def look_alikes(names: Iterable[str]) -> list[list[str]]:
    """The groups of names that have one loose form."""
    return [group for group in _grouped(names, loose_form) if len(group) > 1]


def are_initials(names: Collection[str]) -> bool:
    """Whether the names are letters such as M and F, which mean the same in either case."""
    return any({name.casefold() for name in names} - BLANK_WORDS <= letters for letters in _ABBREVIATIONS)


def cased_letters(counts: Mapping[str, float]) -> set[str]:
    """The letters, such as A and a, whose two cases are two names. `counts` holds each name's number of samples.

    They are so in an alphabet, or where both cases are common. They are not in M, m and F, nor for one stray a.
    """
    pairs = [group for group in look_alikes(counts) if all(len(plain_form(name)) == 1 for name in group)]
    if are_initials(counts):
        return set()
    sizes = [[counts[name] for name in pair] for pair in pairs]
    if len(pairs) >= _PAIRS_OF_AN_ALPHABET or all(min(each) >= _RAREST_CASE * max(each) for each in sizes):
        return {name for pair in pairs for name in pair}
    return set()


def count_names(names: Sequence[str], codes: np.ndarray) -> dict[str, float]:
    """How many cells hold each name, from what `categories` returns."""
    return dict(zip(names, np.bincount(codes[codes >= 0], minlength=len(names)).tolist(), strict=True))


def read_classes(cells: pa.Array) -> tuple[list[str], np.ndarray]:
    """A column's classes in their order, and each cell's place among them: -1 if it is blank."""
    texts, codes = categories(cells)
    spelling = spellings(texts)
    names = in_order(set(spelling.values()))
    places = {name: place for place, name in enumerate(names)}
    return names, np.array([*(places[spelling[text]] for text in texts), -1], np.int32)[codes]


def spellings(texts: Iterable[str]) -> dict[str, str]:
    """Map each text to the shortest text that has the same plain form."""
    groups = _grouped(texts, plain_form)
    return {text: min(group, key=lambda each: (len(each), each)) for group in groups for text in group}


def find_names(texts: Iterable[str], known: Sequence[str]) -> list[int]:
    """Each text's place among the known names, or -1. Another spelling counts if only one name fits it."""
    exact = {name: place for place, name in enumerate(known)}
    plain, loose = (
        {form(group[0]): exact[group[0]] for group in _grouped(known, form) if len(group) == 1}
        for form in (plain_form, loose_form)
    )
    initials = are_initials(known)

    def place(text: str) -> int:
        found = exact.get(text, plain.get(plain_form(text), -1))
        return loose.get(loose_form(text), -1) if found < 0 and (len(text) > 1 or initials) else found

    return list(map(place, texts))


def in_order(names: Collection[str]) -> list[str]:
    """Numbers by value, also within names, so that score9 comes before score10. All else is in code point order."""
    if (values := _values(names)) is not None:
        return [name for _, name in sorted(zip(values, names, strict=True))]
    return sorted(names, key=lambda name: (_text_and_numbers(name), name))


def states_an_order(names: Collection[str]) -> bool:
    """Whether the names rank themselves, as numbers do, or score9 and score10, or 0_none and 1_mild."""
    if len(names) <= 2 or _values(names) is not None:
        return True
    parts = list(map(_text_and_numbers, names))
    if len({each[0] for each in parts}) > 1 or any(len(each) == 1 for each in parts):
        return False
    units = {unit[0] for each in parts if (unit := re.fullmatch(r" ?[^\W\d_]{1,2}", str(each[2])))}  # 500 g, 2 kg.
    return len({tuple(each[1::2]) for each in parts}) == len(names) and len(units) <= 1


def _values(names: Collection[str]) -> list[float] | None:
    values = [value for value in read_numbers(list(names)) if value is not None and not np.isnan(value)]
    return values if len(values) == len(names) and all(re.search(r"\d", name) for name in names) else None


def _text_and_numbers(name: str) -> list[str | float]:
    """Text at the even places and numbers at the odd ones, so that any two such lists can be compared."""
    return [float(part) if place % 2 else part for place, part in enumerate(_NUMBER_IN_A_NAME.split(name))]


def _grouped(names: Iterable[str], form: Callable[[str], str | float]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[form(name)].append(name)
    return list(groups.values())
