"""Whether a command may continue the run in a folder."""

import ast
import hashlib
import json
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dualtrain.console import speaks_for_all, warn
from dualtrain.errors import UserError
from dualtrain.models.build import timm_arguments
from dualtrain.models.origins import origin_of
from dualtrain.recipe.comparison import differences, identifying_settings, learning_settings
from dualtrain.recipe.loading import load_recipe
from dualtrain.recipe.schema import Recipe
from dualtrain.runs.card import DataCard
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.reading import each_run, readable


@dataclass(frozen=True)
class Intent:
    """All that decides what a run learns."""

    recipe: Recipe
    card: DataCard
    code: dict[str, str]
    """The text of the user's plugins, by name."""

    @property
    def digest(self) -> str:
        content = [
            identifying_settings(self.recipe),
            self.card.fingerprint,
            self.card.split_fingerprint,
            sorted(self.code.values()),
        ]
        return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:16]

    def begin(self, folder: RunFolder, run_id: str | None) -> None:
        timm = timm_arguments(self.recipe, self.card.encoding, self.card.views)
        folder.begin(self.recipe, self.card, self.code, run_id, timm, origin_of(self.recipe.model))


def check_continues(folder: RunFolder, intent: Intent) -> None:
    """Refuse a folder that holds anything but an earlier part of this same run."""
    if folder.folds():
        raise UserError(f"{folder.address} holds a run of all folds. Set data.validation.fold=all, or a new run.dir.")
    if not folder.is_run():
        for path in (folder.recipe_file, folder.checkpoints, *folder.results):
            if path.exists():
                raise UserError(
                    f"{folder.address}/{path.name} exists, and dualtrain did not write it. Set a new run.dir."
                )
        return
    saved, card = folder.card(), intent.card
    changes = list(differences(learning_settings(folder.recipe()), learning_settings(intent.recipe)))
    if saved.fingerprint != card.fingerprint:
        changes.append(f"data.path holds other images or labels ({saved.samples} samples then, {card.samples} now)")
        if "pieces" in card.packing.get("roi", {}) and "pieces" not in saved.packing.get("roi", {"pieces": ""}):
            changes.append("its own shards were packed as --roi-pieces largest does")
    elif not changes and saved.split_fingerprint != card.split_fingerprint:
        changes.append("this version of scikit-learn draws other folds, or the data's files have other names")
    has_weights = folder.weights_file.exists() or folder.newest_step() >= 0
    if changes:
        start = f" To train on from its weights, also set model.init_from={folder.address}." if has_weights else ""
        raise UserError(
            f"{folder.address} holds another run: {'; '.join(changes)}. Undo that, or set a new run.dir.{start}"
        )
    if (
        has_weights
        and intent.recipe.run.edited_plugins == "refuse"
        and (names := edited_plugins(folder.code(), intent.code))
    ):
        raise UserError(
            f"{folder.address} began with the plugin {' and '.join(names)}, which has changed since or is not given. "
            f"Restore it from {folder.plugins_file.name} there, or set a new run.dir. To go on with the new code, set "
            "run.edited_plugins=accept."
        )


def edited_plugins(saved: dict[str, str], now: dict[str, str]) -> list[str]:
    """Comments, layout and the files' names don't count."""
    present = set(map(_meaning, now.values()))
    return [name for name, text in saved.items() if _meaning(text) not in present]


def _meaning(code: str) -> str:
    with suppress(SyntaxError, ValueError, RecursionError):
        return ast.dump(ast.parse(textwrap.dedent(code)))
    return code


def as_begun(recipe: Recipe) -> Recipe:
    """With the rules under which its run began, if that was under earlier ones."""
    saved = _earlier_recipe(recipe)
    if (saved or recipe).run.rules > 1:
        return recipe
    changes: dict[str, Any] = {"run.rules": 1, "task.separator": recipe.task.separator or " "}
    kept = []
    for section, name in (("model", "args"), ("train", "optimizer_args")) if saved else ():
        key, (then, now) = f"{section}.{name}", (getattr(getattr(each, section), name) for each in (saved, recipe))
        true = [name for name, value in now.items() if (value is False or value is None) and then.get(name) is True]
        changes[key] = now | dict.fromkeys(true, True)
        kept += [f" {key}.{name} stays true." for name in true]
    if speaks_for_all():
        warn(
            "This run keeps run.rules=1, under which it began. A new run may read the same data better." + "".join(kept)
        )
    return load_recipe(recipe, changes)


def _earlier_recipe(recipe: Recipe) -> Recipe | None:
    for address in filter(None, (recipe.run.dir, recipe.run.resume_from)):
        with suppress(UserError):  # Claiming the folder says what is wrong with it.
            return readable(
                each_run(address, recipe.hardware.cache_dir)[0], lambda _: [], recipe.hardware.cache_dir
            ).recipe()
    return None
