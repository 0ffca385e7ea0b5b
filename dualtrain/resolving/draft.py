"""A recipe while its keys are being chosen."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from dualtrain.recipe.loading import check
from dualtrain.recipe.schema import Recipe

Path = tuple[str, ...]
_NESTED = {("data", "validation"), ("data", "views"), ("data", "where")}
"""The keys whose own keys can each be given or left out."""


class Draft:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.reasons: dict[str, str] = {}
        """Why each chosen key has its value."""

    @property
    def given(self) -> dict[Path, Any]:
        return dict(leaves(self.recipe.model_dump(mode="json", exclude_unset=True)))

    def leaves_out(self, key: str) -> bool:
        """Whether neither this key, nor one above or below it, has a value yet."""
        path = tuple(key.split("."))
        return not any(each[: len(path)] == path[: len(each)] for each in self.given)

    def choose(self, key: str, value: Any, reason: str) -> None:
        self.fill({tuple(key.split(".", 2)): value})
        self.reasons[key] = reason

    def fill(self, values: Mapping[Path, Any]) -> None:
        content = self.recipe.model_dump(mode="json", exclude_unset=True)
        for (*sections, name), value in values.items():
            reduce(lambda section, each: section.setdefault(each, {}), sections, content)[name] = value
        self.recipe = check(Recipe, content, "The recipe, with the keys that were chosen from its data")


def leaves(content: Mapping[str, Any], above: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A recipe's keys with their values."""
    for name, value in content.items():
        path = (*above, name)
        if isinstance(value, dict) and (not above or path in _NESTED):
            yield from leaves(value, path)
        else:
            yield path, value
