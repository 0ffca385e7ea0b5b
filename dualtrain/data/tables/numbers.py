"""A column's text as numbers, whichever marks its writer's country uses."""

import re

import numpy as np

from dualtrain.data.tables.cells import Columns, categories
from dualtrain.errors import UserError, shortened

_SPREADSHEET_ERRORS = (
    "#n/a #na #value! #div/0! #ref! #name? #num! #null! #error! #spill! #calc! #nv #wert! #bezug! #zahl! #n/d #n/b "
    "#valeur! #nom? #nombre! #valore! #valor! #\u00a1valor! #\u00a1ref! #\u00a1div/0! #\u043d/\u0434"
)
MISSING_MARKS = frozenset([*_SPREADSHEET_ERRORS.split(), "n/a", "nan", "<na>", "\\n", "(null)", "<null>"])
"""What spreadsheets and programs write for a missing value, in lower case. None of them is anything's name."""
BLANK_WORDS = MISSING_MARKS | {"", "na", "null", "none"}
"""Among numbers, these mean a missing value too."""
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(BLANK_WORDS, np.nan)
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # Thousands or three decimals: alone, it can't be told.
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<group>[.,'\u2019\u00a0\u202f])\d{3}(?:(?P=group)\d{3})*(?:(?!(?P=group))[.,]\d+)?"
)
_OTHER_MARK = {".": ",", ",": "."}


def number(text: str) -> float | None:
    """The number in one cell. NaN for a blank or a word for one, and None for other text, such as `1,500`."""
    text = text.strip().lower()
    if not _NUMBER.fullmatch(text) or ("," in text and _EITHER.fullmatch(text)):
        return _WORDS.get(text)
    value = float(text.replace(",", "."))
    return value if abs(value) < 1e30 else None


def is_numeric(text: str) -> bool:
    """Even if its value is in doubt."""
    return number(_plain(text)) is not None or bool(_GROUPED.fullmatch(_plain(text)))


def read_numbers(texts: list[str]) -> list[float | None]:
    """A column's cells, of which the clear ones settle the others: beside `0,500`, `1,500` is one and a half."""
    texts = list(map(_plain, texts))
    clear = [text for text in texts if not _EITHER.fullmatch(text)]
    groups = {match["group"] for text in clear if (match := _GROUPED.fullmatch(text))}
    decimals = {mark for text in clear if _NUMBER.fullmatch(text) for mark in ".," if mark in text}
    decimals |= {_OTHER_MARK[mark] for mark in groups & _OTHER_MARK.keys()}

    def read(text: str) -> float | None:
        if either := _EITHER.fullmatch(text):
            if len(decimals) != 1 or (either[1] == "." and "." not in groups):
                return number(text)
            return float(text.replace(either[1], "." if either[1] in decimals else ""))
        grouped = _GROUPED.fullmatch(text)
        return number(text.replace(grouped["group"], "") if grouped else text)

    return list(map(read, texts))


def doubtful_point(texts: list[str]) -> str | None:
    """A cell such as `1.250` beside `700`, whose point may as well separate thousands."""
    texts = list(map(_plain, texts))
    pointed = [text for text in texts if "." in text]
    if not pointed or not all(_EITHER.fullmatch(text) for text in pointed):
        return None
    return pointed[0] if any(re.fullmatch(r"[+-]?\d{1,3}(,\d+)?", text) for text in texts) else None


def unambiguous(texts: list[str]) -> list[str]:
    """Add a fourth decimal to numbers that were stored as numbers, so that no point is taken for thousands."""
    return [f"{text}0" if "." in text else text for text in texts] if doubtful_point(texts) else texts


def numbers(table: Columns, name: str, key: str, remedy: str = "Mend it.") -> np.ndarray:
    """float64, with NaN for blank cells."""
    values, codes = categories(table.column(name))
    parsed = read_numbers(values)
    if None in parsed:
        wrong = parsed.index(None)
        text, sample = values[wrong], table.ids[int(np.argmax(codes == wrong))]
        fault = "is not a plain number"
        if _EITHER.fullmatch(text.strip()):
            fault = f"is ambiguous: it may be {text.replace(',', '')} or {text.replace(',', '.')}. Write one of those"
        raise UserError(f"{key}: {name} is {shortened(text)!r} for {sample}, which {fault}. {remedy}")
    if doubtful := doubtful_point(values):
        sample = table.ids[int(np.argmax(codes == list(map(_plain, values)).index(doubtful)))]
        raise UserError(
            f"{key}: {name} is {doubtful!r} for {sample}, which is ambiguous beside the column's whole numbers. If its "
            f"point separates thousands, save the table without such points. If it is a decimal one, write {doubtful}0."
        )
    return np.array([*parsed, np.nan], np.float64)[codes]


def _plain(text: str) -> str:
    return text.strip().replace("\u2212", "-")
