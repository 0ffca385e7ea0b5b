"""Which differences between two recipes change what is learned."""

from collections.abc import Iterator
from typing import Any

from dualtrain.recipe.schema import Recipe

# The data's addresses may change because their content is compared instead.
_FREE_TO_CHANGE: Any = {
    "hardware": True,
    "data": {"path", "table", "max_unreadable"},
    "run": set(Recipe.model_fields["run"].default.model_dump()) - {"seed", "rules"},
}


_LATER_KEYS = {
    "data": "label_map blank_labels weight",
    "task": "classes",
    "model": "init_ema mean std lora",
    "augment": "gamma gamma_limit blur blur_sigma sharpen sharpen_amount noise noise_sigma elastic elastic_shift "
    "policy policy_chance policy_ops policy_magnitude erase_boxes transforms",
    "train": "lr_scale",
}
"""Those that were added after runs had begun to take their ids from their settings."""


def identifying_settings(recipe: Recipe) -> dict[str, Any]:
    """Without the later keys that it leaves alone, so that a run's id is the same in every version."""
    settings = learning_settings(recipe)
    for name, keys in _LATER_KEYS.items():
        section = getattr(recipe, name)
        for key in keys.split():
            if getattr(section, key) == type(section).model_fields[key].default:
                del settings[f"{name}.{key}"]
    if recipe.data.views:
        settings["data.views"] = recipe.data.views.model_dump(mode="json", exclude_defaults=True)
    return settings


def learning_settings(recipe: Recipe) -> dict[str, Any]:
    """The keys that decide the result, by their dotted names."""
    content = recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE)
    content["stages"] = dict(enumerate(content["stages"]))
    if not recipe.stages:
        content["train"]["norm_batch"] = recipe.train.norm_group
    return {f"{section}.{key}": value for section, keys in content.items() for key, value in keys.items()}


def differences(one: dict[str, Any], other: dict[str, Any], form: str = "{} was {} and is now {}") -> Iterator[str]:
    """`form` is filled with each differing key and its two values."""
    for key in one | other:
        if one.get(key) != other.get(key):
            yield form.format(key, one.get(key), other.get(key))
