"""`data.label_map`: what the cells of label columns stand for."""

from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

BLANK = ""


def _text(cell: Any) -> Any:
    """Python's truth values are written as a table has them."""
    if cell is None:
        return BLANK
    return str(cell).lower() if isinstance(cell, bool) else str(cell) if isinstance(cell, int | float) else cell


def _as_texts(entries: Any) -> Any:
    if not isinstance(entries, dict):
        return {} if entries is None else entries
    return {
        # An override's key is text, and so can't be YAML's null.
        BLANK if cell == "null" else _text(cell): _as_texts(value) if isinstance(value, dict) else _text(value)
        for cell, value in entries.items()
    }


LabelMap = Annotated[
    dict[str, str | dict[str, str]], BeforeValidator(_as_texts), WithJsonSchema({"type": ["object", "null"]})
]
"""A cell's new text. An entry that is itself such a map holds for the column that it names."""
