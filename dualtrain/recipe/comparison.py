"""Which differences between two recipes change what is learned."""

from collections.abc import Iterator
from typing import Any

from dualtrain.recipe.schema import Recipe
from dualtrain.redaction import redacted_values

# The data's addresses and the list of classes may change, because what they give is compared instead.
_FREE_TO_CHANGE: Any = {
    "hardware": True,
    "data": {"path", "table", "max_unreadable"},
    "task": {"classes": True, "auxiliary": {"__all__": {"classes"}}},
    "run": set(Recipe.model_fields["run"].default.model_dump()) - {"seed"},
}


def learning_settings(recipe: Recipe) -> dict[str, Any]:
    """The keys that decide the result, by their dotted names."""
    content = redacted_values(recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE))
    content["stages"] = dict(enumerate(content["stages"]))
    if not recipe.stages:
        content["train"]["norm_batch"] = recipe.train.norm_group
    return {f"{section}.{key}": value for section, keys in content.items() for key, value in keys.items()}


def differences(one: dict[str, Any], other: dict[str, Any], form: str = "{} was {} and is now {}") -> Iterator[str]:
    """`form` is filled with each differing key and its two values."""
    for key in one | other:
        if one.get(key) != other.get(key):
            yield form.format(key, one.get(key), other.get(key))
