"""`hf-hub:` and `local-dir:` in `model.name`: the timm architecture that such a model is."""

from functools import cache
from pathlib import Path
from typing import Any

import timm.models

from dualtrain.errors import UserError, one_line
from dualtrain.recipe.schema import Model

# These would contradict the recipe, or make timm open a file that the recipe names.
RESERVED_ARGUMENTS = (
    "num_classes",
    "in_chans",
    "img_size",
    "features_only",
    "checkpoint_path",
    "cache_dir",
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
    "scriptable",
    "device",
    "dtype",
)
_HUB, _FOLDER = ("hf-hub:", "hf_hub:"), "local-dir:"


def is_stored(name: str) -> bool:
    return name.startswith((*_HUB, _FOLDER))


def timm_name(name: str) -> str:
    return f"{_FOLDER}{Path(name.removeprefix(_FOLDER)).expanduser()}" if name.startswith(_FOLDER) else name


def origin_of(settings: Model) -> dict[str, Any]:
    """The keys of `model` that build the same model without its folder or the Hub. Empty for any other name."""
    if not is_stored(settings.name):
        return {}
    place, local = timm_name(settings.name).partition(":")[2], settings.name.startswith(_FOLDER)
    try:
        config, name, args = _in_folder(place) if local else _on_the_hub(place)
    except Exception as error:
        remedy = "It needs timm's config.json and weights" if local else "Check the name and the network"
        raise UserError(
            f"model.name: can't read {settings.name} as a timm model ({one_line(error)}). {remedy}. For a model of "
            "transformers, see docs/weights.md."
        ) from None
    scales: dict[str, Any] = {
        key: getattr(settings, key) or list(config[key]) for key in ("mean", "std") if key in config
    }
    own = {key: value for key, value in args.items() if key not in RESERVED_ARGUMENTS}
    return {"name": name, "args": own | settings.args, **scales}


def as_architecture(settings: Model) -> Model:
    return settings.model_copy(update=origin_of(settings))


def _in_folder(folder: str) -> tuple[dict[str, Any], str, dict[str, Any]]:
    from timm.models._hub import load_model_config_from_path

    return load_model_config_from_path(folder)


@cache
def _on_the_hub(repository: str) -> tuple[dict[str, Any], str, dict[str, Any]]:
    return timm.models.load_model_config_from_hf(repository)
