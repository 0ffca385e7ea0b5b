"""`data.where`: which rows are kept."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from dualtrain.recipe.section import Section
from dualtrain.recipe.values import listed


def _texts(value: Any) -> list[Any]:
    """YAML reads an empty entry as null, and Python's truth values are written as a table has them."""
    return ["" if each is None else str(each).lower() if isinstance(each, bool) else each for each in listed(value)]


Cells = Annotated[
    list[str], BeforeValidator(_texts), WithJsonSchema({"type": ["string", "number", "boolean", "array", "null"]})
]


class Condition(Section):
    only: Cells = Field([], description="Keep the rows with one of these cells.")
    without: Cells = Field([], description="Leave out the rows with one of these.")
    min: float | None = Field(None, description="Keep the rows whose number is at least this.")
    max: float | None = Field(None, description="And at most this.")

    @model_validator(mode="before")
    @classmethod
    def _spelled_out(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value if isinstance(value, cls) else {"only": value}
        return {"without" if key == "not" and "without" not in value else key: item for key, item in value.items()}

    @model_validator(mode="after")
    def _says_something(self) -> "Condition":
        if not (self.only or self.without) and self.min is None and self.max is None:
            raise ValueError("expected a cell, a list of cells, or {without: ...}, {min: ...}, {max: ...}")
        return self


Where = Annotated[
    dict[str, Condition],
    BeforeValidator(lambda value: {} if value is None else value),
    WithJsonSchema({"type": ["object", "null"]}),
]
