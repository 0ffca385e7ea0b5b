"""`dualtrain.init`: a first recipe, from packed data or from a shipped one."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.held_out import fold_column, stated_splits
from dualtrain.data.indexed import find_column
from dualtrain.data.label_lists import are_lists, joining_mark
from dualtrain.data.leaks import likely_groups
from dualtrain.data.opening import exists
from dualtrain.data.presence import read_presence
from dualtrain.data.tables.cells import categories
from dualtrain.data.tables.numbers import read_numbers
from dualtrain.errors import UserError
from dualtrain.recipe.json_schema import schema_text
from dualtrain.recipe.schema import Data
from dualtrain.storage.addresses import base_name, check_paths
from dualtrain.storage.atomic import write_text
from dualtrain.storage.outputs import check_output

SCHEMA = "recipe.schema.json"
_LABELS = ("label", "target", "class", "category", "labels", "tags")
_MOST_CLASSES_OF_NUMBERS, _LARGEST_SIDE = 50, 1024


def init(source: str | Path, out: str | Path = "recipe.yaml", *, label: str | None = None) -> Path:
    """Write a commented recipe, and beside it the schema that gives an editor completion.

    `source` is packed data, or the name of a shipped recipe such as `mammography`.
    """
    check_paths(source=source, out=out)
    shipped = {
        each.name.removesuffix(".yaml"): each
        for each in (files("dualtrain") / "configs").iterdir()
        if each.name.endswith(".yaml")
    }
    name = str(source).removesuffix(".yaml")
    if name in shipped and not Path(source).is_dir():
        text = shipped[name].read_text(encoding="utf-8").replace(f"configs/{name}.yaml", " ".join(str(out).split()))
    elif exists(str(source)):
        text = _from_data(str(source), label)
    else:
        raise UserError(f"{source} is neither packed data nor a shipped recipe: {', '.join(sorted(shipped))}.")
    path = check_output(out, "a new recipe", lambda _: False)
    write_text(path, f"# yaml-language-server: $schema={SCHEMA}\n{text}")
    if not path.with_name(SCHEMA).exists():
        write_text(path.with_name(SCHEMA), schema_text())
    return path


def _from_data(address: str, label: str | None) -> str:
    dataset = Dataset(Data(path=address))
    folded = {column.casefold(): column for column in dataset.columns}
    label = label or next((folded[name] for name in _LABELS if name in folded), None)
    if label is None:
        raise UserError(f"Name the column to learn with --label. {address} has {', '.join(dataset.columns) or 'none'}.")
    label = find_column(label, dataset.columns, address)
    validation, where = _held_out(dataset, label)
    if where:
        dataset = Dataset(Data(path=address, where=where))
    values, codes = categories(dataset.column(label))
    if not values:
        raise UserError(f"Column {label} of {address} is empty. Name another with --label.")
    kind = _kind(values)
    continuous = kind in ("regression", "multilabel")
    counts = np.bincount(codes[codes >= 0], minlength=1)
    sizes = dataset.shapes.sizes.reshape(-1, 2)
    side = int(np.clip(np.median(sizes[sizes[:, 0] > 0].max(1)) // 32 * 32, 32, _LARGEST_SIDE))
    balance = 0.5 if not continuous and counts.max() > 10 * counts.min() else 0
    positive = ""
    if kind == "binary" and not read_presence(values):
        positive = f"\n  positive: {_quoted(values[int(counts.argmin())])}  # The class to detect: a guess, the rarer."
    chosen = f"\n  where: {json.dumps(where, ensure_ascii=False)}  # Neither trained nor validated on." if where else ""
    bag, pool = "", ""
    if dataset.packing.makes_bags:
        bag = "\n  views: {count: 16, pick: random}  # The tiles or frames that a step takes. Validation takes all."
        pool = "\n  view_pool: attention"
    return f"""# {len(dataset):,} samples. Any key can also be set on the command line, as in train.epochs=3.
# {SCHEMA}, beside this file, lets an editor complete and check the keys.

data:
  path: {_quoted(address)}
  label: {_quoted(label)}  # {len(values):,} distinct values.
  fit: pad  # Keeps the whole image. Or crop, stretch.
  validation: {validation}{chosen}{bag}

task:
  kind: {kind}  # One of multiclass, binary, multilabel, regression, retrieval.{positive}

model:
  name: resnet18.a1_in1k  # Any timm model, such as efficientnet_b2.ra_in1k.
  pretrained: true  # Downloaded on first use.{pool}

augment:
  crop_scale: [0.6, 1.0]
  flip: horizontal  # `both` where there is no up, `none` where left and right differ.

train:
  image_size: {side}  # From the images' usual size. Half of it is four times as fast.
  batch_size: {32 if len(dataset) >= 128 else 8}  # Over all devices. It is accumulated where it does not fit at once.
  epochs: 10
  lr: 2e-3  # Suits this model. `dualtrain find-lr` suggests one for another.
  weight_decay: 0.05
  warmup_epochs: 1
  balance: {balance}  # Up to 1: draws rare classes more often.

run:
  dir: {_quoted(f"runs/{base_name(address.rstrip('/'))}")}  # The same command again resumes it.
  time_limit: null  # Such as 8h30m: saves and stops in time.
"""


def _kind(values: list[str]) -> str:
    parsed = [value for value in read_numbers(values) if value is not None]
    if len(parsed) == len(values) and (len(values) > _MOST_CLASSES_OF_NUMBERS or any(value % 1 for value in parsed)):
        return "regression"
    if (
        (are_lists(values) and any(value.startswith("[") for value in values))
        or joining_mark(values)
        or joining_mark(values, ("|",), evident=False)
    ):
        return "multilabel"
    return "binary" if len(values) == 2 or read_presence(values) else "multiclass"


def _held_out(dataset: Dataset, label: str) -> tuple[str, dict[str, Any]]:
    """The recipe's `validation` and `where`, as the data's own columns and names ask."""
    unlabelled = categories(dataset.image_column(label))[1] < 0
    validation, where = None, {}
    for split in stated_splits(dataset, [label]):
        values, codes = categories(dataset.image_column(split.column))
        held = [value for value in split.values("validation") if not unlabelled[codes == values.index(value)].all()]
        if held and validation is None:
            most = max(held, key=lambda value: (codes == values.index(value)).sum())
            validation = f"{{column: {_quoted(split.column)}, value: {_quoted(most)}}}  # As the data say."
        else:
            most = ""
        others = [value for value in split.values("validation") + split.values("test") if value != most]
        if others and (len(others) < len(values) or codes.min() < 0):
            where[split.column] = {"without": others}
    if validation is None and (column := fold_column(dataset, [label])):
        first = min(categories(dataset.image_column(column))[0], key=lambda value: not value[0].isdigit())
        validation = f"{{column: {_quoted(column)}, value: {_quoted(first)}}}  # Or `fold: all` in place of the value."
    return validation or _folds(Dataset(Data(path=dataset.name, where=where)) if where else dataset, label), where


def _folds(dataset: Dataset, label: str) -> str:
    for column in likely_groups(dataset.columns):
        values, codes = categories(dataset.column(column))
        if column != label and codes.min() >= 0 and 5 <= len(values) < len(codes):
            return f"{{folds: 5, fold: 0, group: {_quoted(column)}}}  # Keeps each group on one side."
    return "{folds: 5, fold: 0}  # A fifth is held out. `fold: all` trains all five."


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
