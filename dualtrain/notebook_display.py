"""How results look in a notebook: as tables and pictures, in HTML with all text escaped."""

import base64
import html
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from dualtrain.errors import shortened
from dualtrain.redaction import redacted

MOST_ROWS, MOST_COLUMNS = 30, 20


class Shown:
    """A result that a notebook shows as a table of its fields."""

    def _repr_html_(self) -> str:
        return fields_html({name: value for name, value in vars(self).items() if not name.startswith("_")})


def fields_html(fields: Mapping[str, object]) -> str:
    """A row for each field that has a value."""
    rows = [
        f"<tr><th>{_text(name)}</th><td>{_cell(value)}</td></tr>"
        for name, value in islice(fields.items(), MOST_ROWS)
        if not (value is None or (isinstance(value, list | dict | tuple) and not value))
    ]
    return f"<table>{''.join(rows)}</table>{_more(len(fields) - MOST_ROWS, 'rows')}"


def table_html(header: Sequence[str], rows: Iterable[Sequence[object]], count: int) -> str:
    """The first rows and columns of a table that has `count` rows."""
    lines = ["".join(f"<th>{_text(name)}</th>" for name in header[:MOST_COLUMNS])]
    lines += ["".join(f"<td>{_cell(each)}</td>" for each in row[:MOST_COLUMNS]) for row in islice(rows, MOST_ROWS)]
    table = "".join(f"<tr>{line}</tr>" for line in lines)
    return f"<table>{table}</table>{_more(count - MOST_ROWS, 'rows')}{_more(len(header) - MOST_COLUMNS, 'columns')}"


def picture_html(content: bytes, media_type: str, caption: str) -> str:
    source = f"data:{media_type};base64,{base64.b64encode(content).decode()}"
    return (
        f'<figure style="display: inline-block; margin: 4px"><figcaption>{_text(caption)}</figcaption>'
        f'<img src="{source}" alt="" style="max-width: 420px"></figure>'
    )


def paragraph_html(text: str) -> str:
    return f"<p>{_text(text)}</p>"


def _cell(value: object) -> str:
    if isinstance(value, Shown):
        return value._repr_html_()
    if isinstance(value, dict):
        return fields_html(value)
    if isinstance(value, list | tuple):
        return ", ".join([*map(_cell, value[:10]), *([f"and {len(value) - 10:,} more"] if len(value) > 10 else [])])
    if isinstance(value, float):
        return "" if value != value else f"{value:.4g}" if abs(value) < 1000 else f"{value:,.1f}"
    return "" if value is None else _text(f"{value:,}" if type(value) is int else value)


def _text(value: object) -> str:
    """A notebook would set what stands between two dollar signs as a formula."""
    return html.escape(shortened(redacted(str(value)), 300)).replace("$", "<span>$</span>")


def _more(count: int, what: str) -> str:
    return paragraph_html(f"{count:,} more {what}") if count > 0 else ""
