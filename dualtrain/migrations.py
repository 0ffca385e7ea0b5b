"""Bringing what an earlier release stored up to date, as it is opened. No other file knows an old version.

Each function takes a file's plain content and returns it in the newest form. The file itself is left as it is.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any

_DEFAULTS_OF_VERSION_3: dict[str, Any] = {
    "data.label": "label",
    "data.views.by": [],
    "data.views.pick": "first",
    "data.views.score": "auto",
    "data.validation.folds": 5,
    "data.validation.fold": 0,
    "task.kind": "multiclass",
    "model.view_pool": "mean",
    "train.image_size": [224, 224],
    "train.batch_size": 32,
    "train.balance": 0,
    "train.schedule": "cosine",
}
"""Of the keys whose default has changed since, or is now chosen from the data."""
_WORDS_TAKEN_AS_TRUE = ("true", "yes", "on", "false", "no", "off")


def migrate_recipe_file(content: dict[str, Any]) -> dict[str, Any]:
    """A run's recipe.yaml, from which users train again. Up to version 3 of runs it had the key `run.rules`."""
    if not isinstance(run := content.get("run"), dict):
        return content
    return content | {"run": {key: value for key, value in run.items() if key != "rules"}}


def migrate_run(record: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """run.json. `defaults` is a recipe with today's. Raises KeyError or TypeError if it is damaged."""
    record = copy.deepcopy(record) if record["version"] < 4 else record
    if record["version"] < 2:
        _run_to_version_2(record)
    if record["version"] < 4:  # Version 3 only added fields.
        _run_to_version_4(record, dict(_keys(defaults)) | _DEFAULTS_OF_VERSION_3)
    return record


def migrate_checkpoint(outline: dict[str, Any]) -> dict[str, Any]:
    """The JSON beside a checkpoint's tensors.

    Version 1 did not follow the gradient's norm. Up to version 3, no schedule allowed more epochs later.
    """
    return {"before_decay": False} | outline | {"progress": {"largest_grad_norm": None} | outline.get("progress", {})}


def migrate_features(table: Any) -> Any:
    """The Arrow table that `embed` wrote. Version 1 did not say which samples the weights had been trained on."""
    return table if "trained_on" in table.column_names else table.append_column("trained_on", [[False] * len(table)])


def migrate_marks(metadata: dict[str, str], record: dict[str, Any]) -> dict[str, str]:
    """The metadata of a run's weights or gallery. Version 1 of each did not say which run it belongs to."""
    return {"run": str(record["id"])} | metadata if record.get("unmarked_files") else metadata


def _run_to_version_2(record: dict[str, Any]) -> None:
    recipe = record["recipe"]
    recipe["run"]["rules"] = 1
    for target in record["data"]["encoding"]["targets"]:
        target["separator"] = recipe["task"]["separator"]
    # Words such as `no` and `off` stayed text, and so acted as true.
    for arguments in (recipe["model"]["args"], recipe["train"]["optimizer_args"]):
        for name, value in arguments.items():
            if isinstance(value, str) and (value.lower() in _WORDS_TAKEN_AS_TRUE or value == "None"):
                arguments[name] = True


def _run_to_version_4(record: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Write the choices of the run's release into its recipe, as keys that the user left out."""
    recipe = record["recipe"]
    data, task, choices = recipe["data"], recipe["task"], {}
    record["unmarked_files"] = recipe["run"].pop("rules", None) == 1
    if record["unmarked_files"]:
        defaults["task.separator"] = " "
    if data["views"] is not None:
        data["views"].setdefault("pick", "first")
    if data["validation"] is not None:
        defaults["data.validation.leaks"] = data["validation"]["leaks"] = "allow"
        choices["data.validation.leaks"] = "The run began in a release that did not keep patients and copies apart."
    targets = record["data"]["encoding"]["targets"]
    for section, target in zip([task, *task["auxiliary"]], targets, strict=True):
        if _reads_differently(target, section.get("label", data["label"])):
            section["classes"] = target["names"]
    if "classes" in task:
        defaults["task.classes"] = task["classes"]
        choices["task.classes"] = "The run began in a release that read its classes so."
    given = [key for key, value in _keys(recipe) if value is not None and value != defaults.get(key)]
    record |= {
        "id": record.get("id"),
        "choices": choices,
        "given": given + ["data.validation"] * (not data["validation"]),
    }


def _keys(recipe: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for section in ("data", "task", "model", "augment", "train"):
        for name, value in recipe[section].items():
            nested = section == "data" and name in ("validation", "views", "where") and value is not None
            for inner, each in value.items() if nested else [("", value)]:
                yield ".".join(filter(None, (section, name, inner))), each


def _reads_differently(target: dict[str, Any], label: str | list[str]) -> bool:
    """Classes were sorted as text, unless all were whole numbers, and every spelling was a class of its own."""
    names = target["names"]
    if target["kind"] == "regression" or (isinstance(label, list) and len(label) > 1 and not target.get("sizes")):
        return False
    if all(name.removeprefix("-").isdecimal() for name in names) and target["kind"] != "multilabel":
        return False
    spellings = {re.sub(r"[-_\s]+", " ", name.casefold()) for name in names}
    return len(spellings) < len(names) or any(re.search(r"[\d#?]|^(n/?a|nan|null)$", name.lower()) for name in names)
