"""`dualtrain.average`."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dualtrain.backends.exchange import on_writer
from dualtrain.backends.protocol import Backend
from dualtrain.backends.selection import choose_launcher
from dualtrain.commands.train import RunResult, train
from dualtrain.console import tell
from dualtrain.errors import UserError
from dualtrain.inference.averaging import mean_weights, norm_statistics
from dualtrain.inference.ensemble import Ensemble, Runs
from dualtrain.inference.job import scoring_hardware
from dualtrain.inference.trained import TrainedRun
from dualtrain.plugin_guard import naming_plugin_lines, with_plugins
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.loading import load_recipe
from dualtrain.recipe.schema import Hardware, Recipe
from dualtrain.runs.continuing import check_continues
from dualtrain.runs.extending import AVERAGED
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.lineage_file import lineage_of
from dualtrain.runs.weights import save_weights
from dualtrain.system.addresses import absolute, check_paths, is_remote
from dualtrain.training.job import Job


@naming_plugin_lines()
def average(
    runs: Runs, out: str | Path, *, plugins: Plugins = (), backend: str = "auto", precision: str = "auto"
) -> RunResult:
    """Average the weights of runs or folds that share their start, and write the result as a finished run.

    BatchNorm's statistics are measured anew. If all runs held out the same samples, the average is validated on those.
    """
    check_paths(out=out)
    hardware, files = scoring_hardware(backend, precision, None, "average"), load_plugins(plugins)
    if is_remote(out):
        raise UserError(f"--out must be a folder on this machine, not {out}.")
    members = _members(runs)
    job = Job.prepare(_recipe(members, str(out), hardware), files)
    card = members[0].card
    if job.card.fingerprint != card.fingerprint or (
        job.recipe.data.validation and job.card.split_fingerprint != card.split_fingerprint
    ):
        raise UserError(f"average needs the data of {members[0].address}, and they or their split have changed since.")
    folder = RunFolder(out)
    marks = sorted(f"{each.folder.run_id()} {each.folder.finished_summary()}" for each in members)
    run_id = hashlib.sha256(repr(marks).encode()).hexdigest()[:16]
    if folder.is_run() and folder.run_id() != run_id:
        raise UserError(f"{out} holds another run. Choose a new --out.")
    check_continues(folder, job.intent)
    if not folder.weights_file.exists():
        work = partial(_write, members, job, run_id, hardware)
        choose_launcher(hardware).launch(partial(with_plugins, files, work))
    tell([], [f"Averaged {len(members)} runs. The result is now finished as a run that has taken all its steps."])
    return train(job.recipe, plugins=files)


def _members(runs: Runs) -> list[TrainedRun]:
    ensemble = Ensemble.open(runs)
    if ensemble.saved:
        raise UserError("average takes run folders, and no blend.")
    first, *others = members = sorted(ensemble.runs, key=lambda run: absolute(run.address))
    if not others or len({absolute(each.address) for each in members}) < len(members):
        raise UserError("Name two or more runs, each once, or a run of all folds.")
    for run in members:
        if not run.folder.finished_summary():
            raise UserError(f"{run.address} is unfinished. Run train again to finish it.")
        if differing := [key for key, value in _shared(run).items() if value != _shared(first)[key]]:
            raise UserError(
                f"{first.address} and {run.address} differ in {differing[0]}, so their weights can't be averaged. "
                "`predict` can average their scores."
            )
    return members


def _shared(run: TrainedRun) -> dict[str, object]:
    """What must be the same for two runs' weights to mean the same."""
    model, card = run.recipe.model, run.card
    return {
        **{f"model.{key}": getattr(model, key) for key in ("name", "args", "pool", "view_pool")},
        "train.image_size": run.recipe.train.image_size,
        "data.fit": run.recipe.data.fit,
        "data.label": run.recipe.data.label,
        "task.auxiliary": [task.names for task in card.encoding.tasks[1:]],
        "data.image_label": run.recipe.data.image_label,
        "data.inputs": [(each.column, each.categories) for each in card.encoding.inputs],
        "model.mean or model.std": (model.mean, model.std),
        "their images or labels": card.fingerprint,
    }


def _recipe(members: list[TrainedRun], out: str, hardware: Hardware) -> Recipe:
    """The first run's. Nothing is held out unless all runs held out the same samples, and those chose no epoch."""
    recipe = members[0].folder.recipe()
    changes: dict[str, Any] = {"run": {"dir": out, "seed": recipe.run.seed, "report": recipe.run.report}}
    changes |= {"hardware": hardware.model_dump(), "train.final_weights": "last", "train.patience": None}
    changes["model.lora"] = None  # Its updates are merged into the weights.
    if len({each.card.split_fingerprint for each in members}) > 1:
        reason = "the runs have between them been trained on the samples that each held out"
    elif any(each.recipe.train.final_weights == "best" for each in members):
        reason = "the validation samples chose a run's epoch, and would flatter the average"
    else:
        return load_recipe(recipe, changes)
    tell([], [f"The average gets no score, since {reason}. Score it on other data with `evaluate --input`."])
    return load_recipe(recipe, changes | {"data.validation": None})


def _write(members: list[TrainedRun], job: Job, run_id: str, hardware: Hardware, backend: Backend) -> None:
    weights = mean_weights(members)
    weights |= norm_statistics(members[0], weights, job.dataset, job.labels, hardware, backend)

    def write() -> None:
        own, *ancestors = job.intent.lineage()
        own = own.having_learned_from([usage for run in members for usage in lineage_of(run.address, job.dataset)])
        origin = {"model.name": f"{AVERAGED} {', '.join(run.address for run in members)}."}
        resolution = replace(job.intent.resolution, choices=origin)
        with (folder := RunFolder(job.recipe.run.dir)).claimed():
            replace(job.intent, resolution=resolution, lineage=lambda: [own, *ancestors]).begin(folder, run_id)
            save_weights(folder, weights, job.schedule.total_steps)

    on_writer(backend, write)
