"""`dualtrain.init`: a first recipe, from packed data or from a shipped one."""

import json
from importlib.resources import files
from pathlib import Path

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.indexed import find_column
from dualtrain.data.opening import exists
from dualtrain.data.tables.cells import categories, number
from dualtrain.errors import UserError
from dualtrain.inspection.leaks import likely_groups
from dualtrain.recipe.json_schema import schema_text
from dualtrain.recipe.schema import Data
from dualtrain.storage.addresses import base_name
from dualtrain.storage.atomic import write_text
from dualtrain.storage.outputs import check_output

SCHEMA = "recipe.schema.json"
_LABELS, _HELD_OUT = ("label", "target", "class", "category"), ("val", "valid", "validation", "dev")
_MOST_CLASSES_OF_NUMBERS, _LARGEST_SIDE = 50, 1024


def init(source: str | Path, out: str | Path = "recipe.yaml", *, label: str | None = None) -> Path:
    """Write a commented recipe, and beside it the schema that gives an editor completion.

    `source` is packed data, or the name of a shipped recipe such as `mammography`.
    """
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
    values, codes = categories(dataset.column(label))
    numeric = all(number(value) is not None for value in values)
    continuous = numeric and (
        len(values) > _MOST_CLASSES_OF_NUMBERS or any((number(value) or 0) % 1 for value in values)
    )
    kind = "regression" if continuous else "binary" if len(values) == 2 else "multiclass"
    counts = np.bincount(codes[codes >= 0], minlength=1)
    sizes = dataset.shapes.sizes.reshape(-1, 2)
    side = int(np.clip(np.median(sizes[sizes[:, 0] > 0].max(1)) // 32 * 32, 32, _LARGEST_SIDE))
    balance = 0.5 if not continuous and counts.max() > 10 * counts.min() else 0
    positive = ""
    if kind == "binary" and not (numeric and {number(value) for value in values} == {0, 1}):
        positive = f"\n  positive: {_quoted(values[int(counts.argmin())])}  # The class to detect: a guess, the rarer."
    return f"""# {len(dataset):,} samples. Any key can also be set on the command line, as in train.epochs=3.

data:
  path: {_quoted(address)}
  label: {_quoted(label)}  # {len(values):,} distinct values.
  fit: pad  # Keeps the whole image. Or crop, stretch.
  validation: {_validation(dataset, folded, label)}

task:
  kind: {kind}  # Or multiclass, binary, multilabel, regression, retrieval.{positive}

model:
  name: resnet18.a1_in1k  # Any timm model, such as efficientnet_b2.ra_in1k.
  pretrained: true  # Downloaded on first use.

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


def _validation(dataset: Dataset, folded: dict[str, str], label: str) -> str:
    if "split" in folded:
        for value in categories(dataset.column(folded["split"]))[0]:
            if value.casefold() in _HELD_OUT:
                return (
                    f"{{column: {_quoted(folded['split'])}, value: {_quoted(value)}}}  # All other rows are trained on."
                )
    for column in likely_groups(dataset.columns):
        values, codes = categories(dataset.column(column))
        if column != label and codes.min() >= 0 and 5 <= len(values) < len(codes):
            return f"{{folds: 5, fold: 0, group: {_quoted(column)}}}  # Keeps each group on one side."
    return "{folds: 5, fold: 0}  # A fifth is held out. `fold: all` trains all five."


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
