"""Keeping text as text in a CSV file. A spreadsheet runs a cell that starts with =, +, - or @."""

import re

_SIGN = r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]"
_FORMULA = re.compile(rf"'*{_SIGN}")
_NUMBER = r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?"
_NUMBERS = re.compile(rf"{_NUMBER}([ ;|]{_NUMBER})*")
_CALL = re.compile(r"\s*(=|[-+@].*[(|!])", re.DOTALL)


def escaped(text: str) -> str:
    """Put a ' before text that a spreadsheet would run, or that `unescaped` would change. A number stays a number."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBERS.fullmatch(text) else text


def unescaped(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


def escaped_key(text: str) -> str:
    """Escape an id that another program must find again, such as -x7Q. It changes only if it would call something."""
    return escaped(text) if _CALL.match(text) else text
