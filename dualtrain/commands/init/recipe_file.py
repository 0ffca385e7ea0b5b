"""`dualtrain.init`: a first recipe, from packed data or from a shipped one."""

import os
import textwrap
from importlib.resources import files
from numbers import Real
from pathlib import Path

from dualtrain.commands.init.budget import Choice, fit_to_hours
from dualtrain.console import tell
from dualtrain.data.indexed import find_column
from dualtrain.data.opening import exists
from dualtrain.errors import UserError
from dualtrain.recipe.json_schema import schema_text
from dualtrain.recipe.loading import as_yaml, load_recipe
from dualtrain.resolving.resolver import Resolved, resolve
from dualtrain.resolving.training_defaults import BACKBONE, FOLLOW_THE_MODEL
from dualtrain.system.addresses import base_name, check_paths
from dualtrain.system.outputs import Written, check_output, write_text

SCHEMA = "recipe.schema.json"
_KIND = "a recipe"
_MOST_HOURS = 10_000
_FOR_SLIDES = {"model.view_pool": "gated_attention", "train.freeze": "backbone"}
_SLIDE_MODEL = """
  # A backbone that was trained on slides does better. Name it as hf-hub:OWNER/NAME.
  view_pool: gated_attention  # A few of a slide's tiles may hold the answer."""
_SLIDE_TRAINING = """
  freeze: backbone  # Each tile's features are computed once, and all epochs and folds train on those."""
_FLIP_HINT = "\n  # Images are not mirrored. If that keeps their labels, set `flip: horizontal`, or `flip: both`."


def init(
    source: str | Path,
    out: str | Path = "recipe.yaml",
    *,
    label: str | None = None,
    hours: float | None = None,
    target: str | None = None,
) -> Path:
    """Write a commented recipe, and beside it the schema that gives an editor completion.

    `source` is packed data, or the name of a shipped recipe such as `mammography`. With `hours`, the model, the
    image size and the epochs are chosen to finish in that time on `target`, such as `t4`, or else on this machine.
    """
    check_paths(source=source, out=out)
    if hours is None and target is not None:
        raise UserError("--target names the hardware for --hours: give that too.")
    if hours is not None and not (isinstance(hours, Real) and 0 < hours <= _MOST_HOURS):
        raise UserError(f"--hours must be a number above 0 and up to {_MOST_HOURS:,}, such as 8 or 0.5.")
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
        if hours is not None:
            raise UserError(f"--hours needs packed data, and {name} is a shipped recipe.")
        text = shipped[name].read_text(encoding="utf-8").replace(f"configs/{name}.yaml", " ".join(str(out).split()))
    elif exists(str(source)):
        text = _from_data(str(source), label, hours, target)
    else:
        raise UserError(f"{source} is neither packed data nor a shipped recipe: {', '.join(sorted(shipped))}.")
    write_text(path, f"# yaml-language-server: $schema={SCHEMA}\n{text}", _KIND)
    if Written(path.parent).is_free(path.with_name(SCHEMA), _KIND):
        write_text(path.with_name(SCHEMA), schema_text(), _KIND)
    return path


def _from_data(address: str, label: str | None, hours: float | None, target: str | None) -> str:
    """The keys that depend on the data are those that a bare `train` would choose, and those for scans and slides."""
    bare = {"data": {"path": address} | ({"label": label} if label else {}), "model": {"name": BACKBONE}}
    resolved = resolve(load_recipe(bare), finds_scans=True)
    recipe, dataset = resolved.recipe, resolved.dataset
    of_slides = dataset.packing.tiling is not None and hours is None
    if of_slides:
        resolved = resolve(load_recipe(bare, _FOR_SLIDES))
        dataset = resolved.dataset
    label = find_column(str(recipe.data.label), dataset.columns, address)
    if "task.kind" not in resolved.resolution.choices:
        raise UserError(f"Column {label} of {address} is empty. Name another with --label.")
    estimate, length, time_limit = "", "  epochs: 10  # You can raise it later, and the run goes on.", "null"
    if hours is not None and recipe.task.has_masks:
        raise UserError("--hours can't estimate segmentation. Leave it out, and see `dualtrain plan --measure`.")
    if hours is not None:
        budget = fit_to_hours(resolved, hours, target)
        resolved = resolve(load_recipe(bare, _keys_of(budget.choice)), finds_scans=True)
        estimate = "".join(f"\n# {line}" for line in textwrap.wrap(budget.estimate, 116, break_on_hyphens=False))
        length, time_limit = _length_lines(budget.choice), f"{hours * 60:.10g}m" if hours % 1 else f"{hours:g}h"
    resolved.announce()
    tell([], [budget.estimate] if hours is not None else [])
    data, task, model, augment, train = (
        _chosen_lines(resolved, section) for section in ("data", "task", "model", "augment", "train")
    )
    if of_slides:
        model, train = _SLIDE_MODEL + model, _SLIDE_TRAINING + train
    flip = "" if "augment.flip" in resolved.resolution.choices else _FLIP_HINT
    return f"""# {len(dataset):,} samples. Any key can also be set on the command line, as in train.epochs=3.
# {SCHEMA}, beside this file, lets an editor complete and check the keys.
# Keys that are commented out are chosen when the run starts, to suit model.name. Set one to fix it.{estimate}

data:
  path: {as_yaml(address)}
  label: {as_yaml(label)}{data}

task:{task}

model:
  name: {resolved.recipe.model.name}  # Any timm model, such as efficientnet_b2.ra_in1k.
  pretrained: true  # Downloaded on first use.{model}

augment:{flip}{augment}

train:{train}
{length}

run:
  dir: {as_yaml(f"runs/{base_name(address.rstrip('/'))}")}  # The same command again resumes it.
  time_limit: {time_limit}  # Such as 8h30m: saves and stops in time.
"""


def _keys_of(choice: Choice) -> dict[str, object]:
    stages = [{"epochs": epochs, "image_size": size} for epochs, size in choice.stages]
    length = {"stages": stages} if len(stages) > 1 else {"train": stages[0]}
    return {"model.name": choice.model, **length}


def _length_lines(choice: Choice) -> str:
    """The end of the `train` section, and the stages if there are any."""
    *earlier, (epochs, size) = choice.stages
    if not earlier:
        return f"  image_size: {as_yaml(size)}\n  epochs: {epochs}  # You can raise it later, and the run goes on."
    lines = [f"  - {as_yaml({'epochs': epochs, 'image_size': size})}" for epochs, size in choice.stages]
    return "\n".join(["", "stages:  # You can raise the last one's epochs later, and the run goes on.", *lines])


def _chosen_lines(resolved: Resolved, section: str) -> str:
    """Each chosen key of a section, below a comment with its reasons."""

    def follows(key: str) -> bool:
        return key in FOLLOW_THE_MODEL and (key, resolved.recipe.data.fit) != ("data.fit", "tile")

    return "".join(
        f"\n  # {reason}\n  {'# ' if follows(key) else ''}{key.removeprefix(f'{section}.')}: {value}"
        for key, (value, reason) in resolved.choices().items()
        if key.startswith(f"{section}.") and key != "data.label"
    )
