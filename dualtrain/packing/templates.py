"""Paths built from a table's columns, as in `{patient_id}/{image_id}.dcm`."""

import re

from dualtrain.data.indexed import find_column
from dualtrain.data.tables.table import Table
from dualtrain.errors import UserError


def is_template(text: str, table: Table) -> bool:
    return text not in table.columns and ("{" in text or "}" in text)


def channel_templates(text: str | None, names: list[str]) -> tuple[str, ...]:
    """The path of each channel's file: from several between commas, or from one with `{channel}` and `names`."""
    if names:
        if not text or "{channel}" not in text:
            raise UserError(
                f"--channels {','.join(names)} takes numbers from 1, or all. Names go with a file for each channel, as "
                "in --image-column '{id}_{channel}.png'."
            )
        return tuple(text.replace("{channel}", name) for name in names)
    parts = [part.strip() for part in re.split(r",(?![^{]*\})", text or "")]
    return tuple(parts) if len(parts) > 1 and all("{" in part for part in parts) else ()


def lone_column(template: str) -> str | None:
    names = set(re.findall(r"\{([^{}]+)\}", template))
    return names.pop() if len(names) == 1 else None


def fill_template(template: str, table: Table) -> list[str]:
    """Each row's path, or nothing where a cell is empty. What stands in braces is only ever a column's name."""
    pieces = re.split(r"\{([^{}]+)\}", template)
    texts, names = pieces[::2], pieces[1::2]
    if any("{" in text or "}" in text for text in texts):
        raise UserError(
            f"--image-column {template} has a brace that holds no column. Write it like {{patient}}/{{image}}.dcm."
        )
    columns = [table.columns[find_column(name, list(table.columns), table.path)] for name in names]
    return [
        texts[0] + "".join(cell + text for cell, text in zip(cells, texts[1:], strict=True)) if all(cells) else ""
        for cells in zip(*columns, strict=True)
    ]
