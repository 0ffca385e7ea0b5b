"""`dualtrain.pseudo_label`."""

import os
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dualtrain.backends.exchange import on_writer
from dualtrain.backends.protocol import Backend
from dualtrain.backends.selection import choose_launcher
from dualtrain.data import pseudo_labels
from dualtrain.data.dataset import Dataset
from dualtrain.data.lineage import lineage_table
from dualtrain.data.opening import is_container
from dualtrain.data.pseudo_labels import PseudoLabels, Teacher
from dualtrain.errors import UserError
from dualtrain.inference.ensemble import Ensemble
from dualtrain.inference.inputs import RawOptions
from dualtrain.inference.job import InferenceJob, scoring_hardware
from dualtrain.notebook_display import Shown
from dualtrain.plugin_guard import naming_plugin_lines, with_plugins
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.loading import dump_recipe, load_recipe
from dualtrain.recipe.schema import Hardware, Recipe
from dualtrain.redaction import redacted_values
from dualtrain.runs.lineage_file import lineage_of
from dualtrain.system.addresses import absolute, check_paths
from dualtrain.system.outputs import check_output, write_text

_KIND = "a recipe with pseudo-labels"


@dataclass(frozen=True)
class PseudoLabelResult(Shown):
    """What `pseudo_label` wrote."""

    recipe: Path
    """Give this to `train`."""
    labels: Path
    samples: int
    unreadable: list[str] = field(default_factory=list)
    """The ids of the samples that could not be read, and get no label."""


@naming_plugin_lines()
def pseudo_label(
    run: str | Path,
    input: str | Path,
    out: str | Path,
    *,
    flips: str = "none",
    plugins: Plugins = (),
    backend: str = "auto",
    precision: str = "auto",
    micro_batch: int | None = None,
) -> PseudoLabelResult:
    """Label unlabelled shards with a run's predictions, and write to `out` a recipe that also trains on them.

    The labels are soft, and each fold learns only from the fold that held out the same samples.
    """
    check_paths(run=run, input=input, out=out)
    hardware, files = scoring_hardware(backend, precision, micro_batch, "pseudo-label"), load_plugins(plugins)
    if Path(out).suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"--out names the recipe to write, such as pseudo.yaml, and not {out}.")
    if not is_container(str(input)):
        raise UserError(f"{input} holds no shards, and training needs them. Pack it as the run's own images were.")
    recipe_file = check_output(out, _KIND)
    labels_file = check_output(recipe_file.with_suffix(".parquet"), pseudo_labels.KIND)
    ensemble = Ensemble.open(run, flips)
    if ensemble.saved:
        raise UserError(f"{run} is a blend. pseudo-label takes one run's folder: name one of its runs.")
    if not ensemble.task.averages_scores:
        raise UserError(f"pseudo-label does not apply to a {ensemble.task.kind} run.")
    if unfinished := [each.address for each in ensemble.runs if not each.folder.finished_summary()]:
        raise UserError(f"{unfinished[0]} is unfinished. Run train again to finish it.")
    recipe = _student_recipe(ensemble, str(run), absolute(input), labels_file)
    job = replace(ensemble.on(input, RawOptions()), teams=list(range(len(ensemble.runs))))
    work = partial(_label, ensemble, job, hardware, recipe, recipe_file, labels_file)
    return choose_launcher(hardware).launch(partial(with_plugins, files, work))


def _student_recipe(ensemble: Ensemble, address: str, shards: str, labels_file: Path) -> Recipe:
    """The run's own recipe, with one more source. An earlier round's labels of the same shards are replaced."""
    recipes = [each.folder.recipe() for each in ensemble.runs]
    first = recipes[0]
    kept = [each for each in first.data.sources if not (each.pseudo_labels and each.path == shards)]
    source = kept[0].model_dump() | {"path": shards, "training_only": True, "pseudo_labels": absolute(labels_file)}
    changes: dict[str, Any] = {"data.path": [*(each.model_dump() for each in kept), source]}
    changes |= {"run.dir": f"{address.rstrip('/')}-pseudo", "run.resume_from": None, "run.stop_at_step": None}
    if len(recipes) > 1 and first.data.validation:
        changes["data.validation"] = first.data.validation.model_dump() | {"fold": "all", "value": None}
    if first.model.init_from != recipes[-1].model.init_from:  # Each fold began from its own fold of one run.
        changes["model.init_from"] = os.path.dirname(first.model.init_from or "")
    return load_recipe(first, redacted_values(changes))


def _label(
    ensemble: Ensemble,
    job: InferenceJob,
    hardware: Hardware,
    recipe: Recipe,
    recipe_file: Path,
    labels_file: Path,
    backend: Backend,
) -> PseudoLabelResult:
    source, task, outputs = job.source, ensemble.task, job.outputs(hardware, backend, features=False)
    assert isinstance(source, Dataset)

    def write() -> None:
        teachers = [
            Teacher(
                np.where(outputs.readable[:, None], task.scores([values], []), np.nan).astype(task.score_dtype),
                lineage_table(lineage_of(run.address)),
            )
            for run, values in zip(ensemble.runs, outputs.values, strict=True)
        ]
        PseudoLabels(source.ids, task.names, source.sources[0].fingerprint, teachers).write(labels_file)
        write_text(recipe_file, dump_recipe(recipe), _KIND)

    on_writer(backend, write)
    return PseudoLabelResult(recipe_file, labels_file, int(outputs.readable.sum()), job.unreadable(outputs.readable))
