"""Leaks: what a split's validation samples share with the samples that the weights are trained on."""

from collections.abc import Sequence

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.groups import Link, SplitRules, column_links, fixed_links, group_columns, shared
from dualtrain.data.lineage import Identities, Usage
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Data

_ALLOW = "If it is meant, set data.validation.leaks=allow."


class Leak(UserError):
    """The split would make the validation score flatter the model."""


def all_links(dataset: Dataset, data: Data, rules: SplitRules) -> list[Link]:
    named = data.validation.groups if data.validation else []
    return column_links(dataset, [*named, *group_columns(dataset, data, rules)]) + fixed_links(dataset, rules)


def without_leaks(
    dataset: Dataset,
    data: Data,
    rules: SplitRules,
    trained: np.ndarray,
    held_out: np.ndarray,
    ancestors: Sequence[Usage],
    notes: list[str],
) -> tuple[np.ndarray, np.ndarray]:
    """The two masks, after `data.validation.leaks` has been applied. A `training_only` sample that leaks is dropped."""
    assert data.validation is not None
    policy, owners = data.validation.leaks, dataset.owners
    for ancestor in ancestors:
        if (seen := Identities.of(dataset).trained_by(ancestor) & held_out).any():
            fault = (
                f"{ancestor.run} was trained on {seen.sum():,} of the {held_out.sum():,} validation samples, such as "
                f"{dataset.ids[int(seen.argmax())]}, or on their patients or copies"
            )
            if policy == "allow":
                notes.append(f"{fault}, so the score may flatter.")
            elif policy == "stop" or seen.sum() == held_out.sum():
                raise Leak(
                    f"{fault}, so the score would flatter. Leave data.validation out, and this run keeps that run's "
                    f"split. {_ALLOW}"
                )
            else:
                held_out = held_out & ~seen
                notes.append(f"{fault}. They are not validated on.")
    before, named = trained.sum(), [link.column for link in column_links(dataset, data.validation.groups)]
    for link in all_links(dataset, data, rules):
        extra = trained & dataset.training_only & (policy != "allow" or link.column in named)
        for samples, treatment in ((extra, "drop"), (trained & ~extra, policy)):
            if not len(images := shared(link, owners, samples, held_out)):
                continue
            leaking = np.isin(np.arange(len(trained)), owners[images])
            fault = _describe(dataset, link, int(images[0]), int(leaking.sum()))
            if treatment == "stop":
                raise Leak(f"{fault}, so the score would flatter. {_remedy(link, data)} {_ALLOW}")
            notes.append(
                f"{fault}, so the score may flatter." if treatment == "allow" else f"{fault}, and are left out."
            )
            trained = trained & ~leaking if treatment == "drop" else trained
            if treatment == "drop" and samples is not extra and 2 * trained.sum() < before:
                raise Leak(
                    f"{fault}. Leaving them out would lose most of the training set. Draw a new split with "
                    f"data.validation.folds=5. {_ALLOW}"
                )
    return trained, held_out


def _describe(dataset: Dataset, link: Link, image: int, count: int) -> str:
    what = "are copies of" if link.column is None else f"share their {link.column} with"
    return f"{count:,} training samples, such as {dataset.image_ids[image]}, {what} a validation sample"


def _remedy(link: Link, data: Data) -> str:
    assert data.validation is not None
    if data.validation.column is None:
        return f"Set data.validation.group={link.column}, or leave that key out."
    return f"Mend column {data.validation.column}, or leave those samples out with data.validation.leaks=drop."
