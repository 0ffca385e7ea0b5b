"""`data.label_map`: what the cells of label columns stand for."""

from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

BLANK = ""
_NO_VALUE = ("None", "NaN", "nan", ".nan")


def _text(cell: Any) -> Any:
    """Python's truth values are written as a table has them."""
    if cell is None:
        return BLANK
    return str(cell).lower() if isinstance(cell, bool) else str(cell) if isinstance(cell, int | float) else cell


def _as_texts(entries: Any, depth: int = 0) -> Any:
    if not isinstance(entries, dict):
        return {} if entries is None else entries
    texts = {}
    for cell, value in entries.items():
        if value is None and ":" in str(cell):
            raise ValueError(f"{cell} needs a space after its colon")
        if isinstance(value, list | tuple) or (depth and isinstance(value, dict)):
            raise ValueError(f"{cell} must stand for one value, or for null")
        own = _as_texts(value, depth + 1) if isinstance(value, dict) else _text(value)
        # An override's key is text, and so can't be YAML's null.
        texts[BLANK if cell == "null" else _text(cell)] = BLANK if own in _NO_VALUE else own
    return texts


LabelMap = Annotated[
    dict[str, str | dict[str, str]], BeforeValidator(_as_texts), WithJsonSchema({"type": ["object", "null"]})
]
"""A cell's new text. An entry that is itself such a map holds for the column that it names."""
