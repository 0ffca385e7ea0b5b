"""`dualtrain.inspect`."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dualtrain.commands.inspect import contact_sheet, integrity
from dualtrain.commands.inspect.subject import inspected_recipe
from dualtrain.data.dataset import Dataset
from dualtrain.data.groups import column_links, group_columns, shared
from dualtrain.data.leaks import Leak
from dualtrain.data.parts import missing_parts
from dualtrain.errors import RunError, UserError
from dualtrain.notebook_display import Shown
from dualtrain.plugin_guard import naming_plugin_lines
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe import loading
from dualtrain.recipe.loading import Overrides, RecipeLike
from dualtrain.recipe.schema import Recipe
from dualtrain.recipe.values import listed
from dualtrain.resolving.resolver import resolve
from dualtrain.system.addresses import check_paths
from dualtrain.system.retries import reason
from dualtrain.tasks.labels import Labels, read_labels, split_rules


@dataclass(frozen=True)
class InspectResult(Shown):
    """What `inspect` found in a data set."""

    samples: int
    images: int
    files: int
    image_bytes: int
    columns: list[str]
    heights: tuple[int, int, int]
    """The least, the median and the most."""
    widths: tuple[int, int, int]
    channels: int
    bits: int
    label: str | None
    balance: dict[str, dict[str, int]]
    """Each class's count in `training` and `validation`, or in `all` without a split."""
    unreadable: dict[str, str] | None
    """Ids with reasons. None if the images were not read."""
    changed_shards: list[str] | None
    duplicates: list[list[str]]
    """The ids of each set of equal images."""
    duplicates_across_split: list[list[str]]
    leaks: dict[str, list[str]]
    """For each group column, the values found in both training and validation."""
    notes: list[str]
    sheet: Path | None


@naming_plugin_lines()
def inspect(
    source: RecipeLike,
    overrides: Overrides = (),
    *,
    group: str | None = None,
    sheet: str | Path | None = None,
    quick: bool = False,
    plugins: Plugins = (),
) -> InspectResult:
    """Describe and check shards, or the data of a recipe, which is a mapping or a .yaml file.

    Overrides such as `data.label=kind` apply to both. `group` is a column to check for leaks, beside those whose
    names suggest a group. `sheet` is a picture to write. `quick` skips reading every image.
    """
    is_recipe = loading.is_recipe(source)
    check_paths(source=None if is_recipe else source, sheet=sheet)
    load_plugins(plugins)
    recipe = inspected_recipe(source, overrides)
    sheet = None if sheet is None else contact_sheet.checked_destination(sheet)
    try:
        return _inspect(recipe, is_recipe, group, sheet, quick)
    except OSError as error:
        raise RunError(f"Reading the data failed: {reason(error)}.") from error


def _inspect(recipe: Recipe, is_recipe: bool, group: str | None, sheet: Path | None, quick: bool) -> InspectResult:
    recipe, dataset, labels, notes = _opened(recipe, is_recipe)
    data = recipe.data
    named = [*filter(None, [group]), *(data.validation.groups if data.validation else ())]
    if group and not data.validation:
        raise UserError("--group needs a split: give a recipe, or data.validation='{column: split, value: val}'.")
    has_label = data.label != "label" or "label" in map(str.casefold, dataset.columns)
    cells = None
    if labels:
        cells = labels.task.describe(labels.truth) if labels.task.has_own_rows else None
        notes = notes if cells else [labels.summary(), *notes]
    elif has_label and isinstance(data.label, str):
        cells = dataset.column(data.label).to_pylist()

    duplicates = integrity.duplicate_images(dataset)
    trained, held_out = np.zeros((2, len(dataset)), bool)
    if labels:
        trained[labels.training], held_out[labels.validation] = True, True
    owners = dataset.owners
    links = (
        column_links(dataset, [*named, *group_columns(dataset, data, split_rules(recipe.task))])
        if data.validation
        else []
    )
    if sheet is not None:
        tiles = (
            contact_sheet.first_batch_tiles(dataset, labels, recipe, cells)
            if is_recipe and labels
            else contact_sheet.stored_tiles(dataset, cells)
        )
        contact_sheet.write_sheet(sheet, tiles)
    sizes = dataset.image_sizes
    heights, widths = ((int(side.min()), int(np.median(side)), int(side.max())) for side in sizes.T)
    return InspectResult(
        samples=len(dataset),
        images=int(dataset.view_counts.sum()),
        files=sum(len(source.files) for source in dataset.sources),
        image_bytes=sum(source.image_bytes for source in dataset.sources),
        columns=dataset.columns,
        heights=heights,
        widths=widths,
        channels=dataset.shapes.channels,
        bits=dataset.shapes.bits,
        label=", ".join(listed(data.label)) if has_label else None,
        balance=_balance(cells, labels if data.validation else None) if cells else {},
        unreadable=None if quick else integrity.unreadable_images(dataset),
        changed_shards=None if quick else integrity.changed_shards(dataset),
        duplicates=[dataset.image_ids.take(images).to_pylist() for images in duplicates],
        duplicates_across_split=[
            dataset.image_ids.take(images).to_pylist()
            for images in duplicates
            if trained[owners[images]].any() and held_out[owners[images]].any()
        ],
        leaks={
            name: dataset.image_column(name).take(shared(link, owners, held_out, trained)).unique().to_pylist()
            for link in links
            if (name := link.column)
        },
        notes=[*notes, *([*labels.notes, *labels.warnings(recipe.task)] if labels else [])],
        sheet=sheet,
    )


def _opened(recipe: Recipe, is_recipe: bool) -> tuple[Recipe, Dataset, Labels | None, list[str]]:
    """As `train` would read it, with notes. A split that `train` would refuse is shown with its leaks."""
    if not (is_recipe or recipe.data.validation):
        dataset = Dataset.of(recipe)
        lacking = [f"These shards lack part {part} of their packing." for part in missing_parts(dataset.sources)]
        return recipe, dataset, None, [*dataset.notes, *lacking]
    resolved = resolve(recipe)
    resolved.announce()
    recipe, dataset = resolved.recipe, resolved.dataset
    try:
        return recipe, dataset, read_labels(dataset, recipe.data, recipe.task, resolved.ancestors()), dataset.notes
    except Leak as leak:
        recipe = loading.load_recipe(recipe, {"data.validation.leaks": "allow"})
        labels = replace(read_labels(dataset, recipe.data, recipe.task), notes=[])
        return recipe, dataset, labels, [*dataset.notes, f"`train` would stop: {leak}"]


def _balance(cells: list[str], labels: Labels | None) -> dict[str, dict[str, int]]:
    """The largest class first."""
    parts = {"training": labels.training, "validation": labels.validation} if labels else {"all": np.arange(len(cells))}
    counts = {part: Counter(cells[sample] for sample in samples.tolist()) for part, samples in parts.items()}
    return {name: {part: counts[part][name] for part in parts} for name, _ in Counter(cells).most_common()}
