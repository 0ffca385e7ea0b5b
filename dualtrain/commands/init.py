"""`dualtrain.init`: a first recipe, from packed data or from a shipped one."""

import os
from importlib.resources import files
from pathlib import Path

from dualtrain.data.indexed import find_column
from dualtrain.data.opening import exists
from dualtrain.errors import UserError
from dualtrain.recipe.json_schema import schema_text
from dualtrain.recipe.loading import as_yaml, load_recipe
from dualtrain.resolving.resolver import Resolved, resolve
from dualtrain.system.addresses import base_name, check_paths
from dualtrain.system.outputs import Written, check_output, write_text

SCHEMA = "recipe.schema.json"
_KIND = "a recipe"
_MODEL = "resnet18.a1_in1k"


def init(source: str | Path, out: str | Path = "recipe.yaml", *, label: str | None = None) -> Path:
    """Write a commented recipe, and beside it the schema that gives an editor completion.

    `source` is packed data, or the name of a shipped recipe such as `mammography`.
    """
    check_paths(source=source, out=out)
    if os.path.lexists(Path(out).expanduser()):  # Even an unedited recipe may be that of a run under way.
        raise UserError(f"--out {out} exists: choose another name.")
    path = check_output(out, _KIND)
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
    write_text(path, f"# yaml-language-server: $schema={SCHEMA}\n{text}", _KIND)
    if Written(path.parent).is_free(path.with_name(SCHEMA), _KIND):
        write_text(path.with_name(SCHEMA), schema_text(), _KIND)
    return path


def _from_data(address: str, label: str | None) -> str:
    """The keys that depend on the data are those that a bare `train` would choose."""
    bare = {"data": {"path": address} | ({"label": label} if label else {}), "model": {"name": _MODEL}}
    resolved = resolve(load_recipe(bare))
    recipe, dataset = resolved.recipe, resolved.dataset
    label = find_column(str(recipe.data.label), dataset.columns, address)
    if "task.kind" not in resolved.resolution.choices:
        raise UserError(f"Column {label} of {address} is empty. Name another with --label.")
    resolved.announce()
    data, task, model, train = (_chosen_lines(resolved, section) for section in ("data", "task", "model", "train"))
    return f"""# {len(dataset):,} samples. Any key can also be set on the command line, as in train.epochs=3.
# {SCHEMA}, beside this file, lets an editor complete and check the keys.

data:
  path: {as_yaml(address)}
  label: {as_yaml(label)}
  fit: pad  # Keeps the whole image. Or crop, stretch.{data}

task:{task}

model:
  name: {_MODEL}  # Any timm model, such as efficientnet_b2.ra_in1k.
  pretrained: true  # Downloaded on first use.{model}

augment:
  crop_scale: [0.6, 1.0]
  flip: horizontal  # `both` where there is no up, `none` where left and right differ.

train:{train}
  epochs: 10
  lr: 2e-3  # Suits this model. `dualtrain find-lr` suggests one for another.
  weight_decay: 0.05
  warmup_epochs: 1

run:
  dir: {as_yaml(f"runs/{base_name(address.rstrip('/'))}")}  # The same command again resumes it.
  time_limit: null  # Such as 8h30m: saves and stops in time.
"""


def _chosen_lines(resolved: Resolved, section: str) -> str:
    """Each chosen key of a section, below a comment with its reasons."""
    return "".join(
        f"\n  # {reason}\n  {key.removeprefix(f'{section}.')}: {value}"
        for key, (value, reason) in resolved.choices().items()
        if key.startswith(f"{section}.") and key != "data.label"
    )
