"""A sweep's settings: each combination of some keys' values, with a folder's name for it."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from dualtrain.errors import UserError
from dualtrain.recipe.comparison import learning_settings
from dualtrain.recipe.loading import RecipeLike, load_recipe, parse_override
from dualtrain.recipe.schema import Recipe
from dualtrain.redaction import redacted

MAX_RUNS = 1000
Values = Mapping[str, Sequence[Any]] | Sequence[str]


@dataclass(frozen=True)
class Setting:
    values: dict[str, Any]
    recipe: Recipe

    @property
    def title(self) -> str:
        return " ".join(f"{key}={_text(value)}" for key, value in self.values.items()) or "as it is"

    @property
    def folder(self) -> str:
        """The name of this setting's folder. It follows from the values alone, so a sweep can get more values later."""
        text = self.title.replace(" ", ",") if self.values else "recipe"
        plain = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", text)
        return (
            plain
            if plain == text and len(text) <= 120
            else f"{plain[:100]}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
        )


def split_values(override: str) -> list[str]:
    """`KEY=A,B` as `KEY=A` and `KEY=B`. A comma between brackets or quotes belongs to its value."""
    key, equals, text = override.partition("=")
    values, depth = [""], 0
    for part in re.findall(r"\"[^\"]*\"|'[^']*'|.", text, re.DOTALL):
        depth += (part in "[{(") - (part in "]})")
        values = [*values, ""] if part == "," and not depth else [*values[:-1], values[-1] + part]
    if len(values) > 1 and not all(map(str.strip, values)):
        raise UserError(f"{override!r} has an empty value. Write no space after a comma, and null for none.")
    return [key + equals + value.strip() for value in values]


def settings(recipe: RecipeLike, values: Values, seeds: int) -> list[Setting]:
    grid = _grid(values)
    if (count := math.prod(map(len, grid.values())) * seeds) > MAX_RUNS:
        raise UserError(f"That is {count:,} runs, and a sweep takes up to {MAX_RUNS:,}.")
    found: dict[str, Setting] = {}
    for combination in product(*grid.values()):
        checked = load_recipe(recipe, dict(zip(grid, combination, strict=True)))
        setting = Setting({key: _value_of(checked, key) for key in grid}, checked)
        meaning = repr([learning_settings(checked), checked.data.path, checked.data.table])
        if (twin := found.setdefault(meaning, setting)) is not setting:
            raise UserError(f"{twin.title} and {setting.title} train the same run. Leave one out.")
    return list(found.values())


def _grid(values: Values) -> dict[str, list[Any]]:
    pairs: list[tuple[str, Any]]
    if isinstance(values, Mapping):
        pairs = list(values.items())
    else:
        parsed = [
            list(map(parse_override, split_values(each))) for each in ([values] if isinstance(values, str) else values)
        ]
        pairs = [(each[0][0], [value for _, value in each]) for each in parsed]
    if len(dict(pairs)) < len(pairs):
        raise UserError("A key is given values twice. Join them, as in train.lr=1e-3,3e-3.")
    for key, options in pairs:
        if key.partition(".")[0] in ("run", "hardware"):
            raise UserError(
                f"A sweep can't vary {key}. The seed varies by --seeds, and the other keys change no result."
            )
        if isinstance(options, str | Mapping) or not hasattr(options, "__len__") or not len(options):
            raise UserError(f"{key} needs a list of values, not {options!r}.")
    return {key: options.tolist() if hasattr(options, "tolist") else list(options) for key, options in pairs}


def _value_of(recipe: Recipe, key: str) -> Any:
    """As it was checked, so that 1e-3 and 0.001 are one."""
    value: Any = recipe.model_dump(mode="json")
    for part in key.split("."):
        value = value[int(part)] if isinstance(value, list) else value[part]
    return value


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return (
            "x".join(map(str, value))
            if len(value) == 2 and type(value[0]) is int
            else f"[{','.join(map(_text, value))}]"
        )
    return (
        {None: "null", True: "true", False: "false"}[value]
        if value is None or isinstance(value, bool)
        else redacted(str(value))
    )
