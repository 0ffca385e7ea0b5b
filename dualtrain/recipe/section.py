"""What all sections of a recipe have in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

CHOSEN = "x-chosen-from-the-data"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def chosen(default: Any, description: str, **limits: Any) -> Any:
    """A key that the resolver fills in from the data. `default` holds until then, and where the data say nothing."""
    return Field(default, description=description, json_schema_extra={CHOSEN: True}, **limits)
