"""Whether a command may continue the run in a folder."""

import ast
import hashlib
import json
import textwrap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from dualtrain.data.lineage import Usage
from dualtrain.errors import UserError
from dualtrain.models.build import timm_arguments
from dualtrain.models.origins import origin_of
from dualtrain.recipe.comparison import differences, learning_settings
from dualtrain.recipe.schema import Recipe
from dualtrain.runs.card import DataCard
from dualtrain.runs.extending import check_extendable, is_shorter
from dualtrain.runs.folder import Resolution, RunFolder
from dualtrain.runs.lineage_file import read_lineage, write_lineage
from dualtrain.tasks.encoding import Encoding


@dataclass(frozen=True)
class Intent:
    """All that decides what a run learns."""

    recipe: Recipe
    card: DataCard
    code: dict[str, str]
    """The text of the user's plugins, by name."""
    resolution: Resolution
    lineage: Callable[[], list[Usage]]

    @property
    def digest(self) -> str:
        content = [
            learning_settings(self.recipe),
            self.card.fingerprint,
            self.card.split_fingerprint,
            sorted(self.code.values()),
        ]
        return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:16]

    def begin(self, folder: RunFolder, run_id: str | None) -> None:
        timm = timm_arguments(self.recipe, self.card.encoding, self.card.views)
        folder.begin(self.recipe, self.resolution, self.card, self.code, run_id, timm, origin_of(self.recipe.model))
        if read_lineage(folder) is None:
            write_lineage(folder, self.lineage())
        folder.publish()


def check_continues(folder: RunFolder, intent: Intent) -> None:
    """Refuse a folder that holds anything but an earlier part of this same run, or this run with fewer epochs."""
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
    if is_longer := is_shorter(folder, intent.recipe):
        changes = []
    if saved.fingerprint != card.fingerprint:
        changes.append(f"data.path holds other images or labels ({saved.samples} samples then, {card.samples} now)")
    elif not changes and saved.split_fingerprint != card.split_fingerprint:
        changes.append("this version of scikit-learn draws other folds, or the data's files have other names")
    elif not changes and _outline(saved.encoding) != _outline(card.encoding):
        changes.append("its classes, inputs or training samples were read in another way than they are now")
    elif not changes and saved.encoding.main.teacher_digests != card.encoding.main.teacher_digests:
        changes.append("its teacher has other weights than when it began")
    has_weights = folder.weights_file.exists() or folder.newest_step() >= 0
    if changes:
        start = f" To train on from its weights, also set model.init_from={folder.address}." if has_weights else ""
        raise UserError(
            f"{folder.address} holds another run: {'; '.join(changes)}. Undo that, or set a new run.dir.{start}"
        )
    if is_longer:
        check_extendable(folder)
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


def _outline(encoding: Encoding) -> list[object]:
    """What of an encoding does not depend on rounding."""
    tasks = [*encoding.tasks, *filter(None, [encoding.image_task])]
    return [*(task.outline() for task in tasks), *(each.categories for each in encoding.inputs)]


def edited_plugins(saved: dict[str, str], now: dict[str, str]) -> list[str]:
    """Comments, layout and the files' names don't count."""
    present = set(map(_meaning, now.values()))
    return [name for name, text in saved.items() if _meaning(text) not in present]


def _meaning(code: str) -> str:
    with suppress(SyntaxError, ValueError, RecursionError):
        return ast.dump(ast.parse(textwrap.dedent(code)))
    return code
