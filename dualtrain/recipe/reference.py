"""The key reference of docs/recipe.md, from the schema: `python -m dualtrain.recipe.reference PAGE`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from dualtrain.recipe.loading import section_of
from dualtrain.recipe.schema import Recipe
from dualtrain.recipe.section import CHOSEN

MARKER = "<!-- `make docs` writes the rest of this page from dualtrain/recipe/schema.py. -->"


def with_reference(page: str) -> str:
    """The page, with all that follows the marker written anew."""
    lines = [page.partition(MARKER)[0] + MARKER]
    for name, field in Recipe.model_fields.items():
        lines += ["", f"### {name}", "", "| Key | Default | Meaning |", "|---|---|---|", *_rows(field, "")]
    return "\n".join(lines) + "\n"


def _rows(parent: FieldInfo, prefix: str) -> Iterator[str]:
    section = section_of(parent)
    for name, field in section.model_fields.items() if section else ():
        meaning = field.description or ""
        choices = [f"`{choice}`" for choice in get_args(field.annotation)]
        if get_origin(field.annotation) is Literal and not all(choice in meaning for choice in choices):
            meaning += f" One of {', '.join(choices)}."
        yield f"| `{prefix}{name}` | {_default(field)} | {meaning} |"
        yield from _rows(field, f"{prefix}{name}.{'COLUMN.' * (get_origin(field.annotation) is dict)}")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.json_schema_extra == {CHOSEN: True}:
        return "[chosen](#keys-that-are-chosen-from-the-data)"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_defaults=True)
    # Inside a list, so that YAML writes a lone scalar without its end-of-document mark.
    return f"`{yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]}`"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_reference(path.read_text(encoding="utf-8")), encoding="utf-8")
