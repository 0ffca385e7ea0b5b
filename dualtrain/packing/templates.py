"""Paths built from a table's columns, as in `{patient_id}/{image_id}.dcm`."""

import re

from dualtrain.data.indexed import find_column
from dualtrain.data.tables.table import Table
from dualtrain.errors import UserError


def is_template(text: str, table: Table) -> bool:
    return text not in table.columns and ("{" in text or "}" in text)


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
