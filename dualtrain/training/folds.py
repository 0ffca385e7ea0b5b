"""`fold: all`: each fold is a run in a folder of its own, and their validations join into out-of-fold predictions."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dualtrain.backends.exchange import on_writer
from dualtrain.backends.protocol import Backend
from dualtrain.console import say
from dualtrain.data.dataset import Dataset
from dualtrain.data.splits import each_fold
from dualtrain.errors import UserError
from dualtrain.recipe.loading import load_recipe
from dualtrain.recipe.schema import Recipe
from dualtrain.reporting.page import AllFolds
from dualtrain.resolving.resolver import Resolved
from dualtrain.runs.continuing import check_continues
from dualtrain.runs.extending import is_shorter
from dualtrain.runs.folder import FOLDS_FORMAT, FOLDS_VERSION, RunFolder, list_checkpoints
from dualtrain.runs.image_rows import join_tables
from dualtrain.runs.metrics_log import nulled
from dualtrain.runs.mirror import in_turn, put
from dualtrain.runs.predictions import read_predictions, write_predictions
from dualtrain.runs.reading import begun_runs, each_run, readable
from dualtrain.runs.report import write_report
from dualtrain.runs.validated import Scored, stored_fold
from dualtrain.system.addresses import is_remote, join
from dualtrain.system.heap import release_memory
from dualtrain.system.outputs import write_json
from dualtrain.tasks.predictions import Predictions
from dualtrain.training.job import Job
from dualtrain.training.replica import run_replica
from dualtrain.training.stopping import OTHER_TASKS
from dualtrain.units import format_bytes, format_metrics


@dataclass(frozen=True)
class Folds:
    recipe: Recipe
    jobs: list[Job]

    @classmethod
    def prepare(cls, resolved: Resolved, plugins: tuple[Path, ...] = ()) -> "Folds":
        recipes = fold_recipes(resolved.recipe, resolved.dataset)
        jobs = [Job.prepare(replace(resolved, recipe=each), plugins, len(recipes)) for each in recipes]
        return cls(resolved.recipe, jobs)

    @property
    def warnings(self) -> list[str]:
        """One of each kind, since folds differ in little but the counts and the examples."""
        kinds = {
            re.sub(r"[\d,]+|such as [^ ]+", "", warning): warning
            for job in reversed(self.jobs)
            for warning in job.warnings
        }
        return list(kinds.values())

    def run(self, numbers: list[int], deadline: float | None, backend: Backend) -> dict[str, Any]:
        """Train these folds one after another, on all replicas."""
        on_writer(backend, self.begin)
        summaries: dict[int, dict[str, Any]] = {}
        for number in numbers:
            if backend.rank == 0:
                say(f"{_name(number)}, {number + 1} of {len(self.jobs)}:")
            summaries[number] = run_replica(self.jobs[number], deadline, backend, len(numbers) - len(summaries))
            release_memory()
            if summaries[number]["status"] != "finished":
                break
        return on_writer(backend, partial(self.conclude, summaries))

    def begin(self) -> None:
        with in_turn(self.recipe.run.dir):
            self._begin()

    def conclude(self, own: dict[int, dict[str, Any]], stop_reason: str | None = None) -> dict[str, Any]:
        """Write the joint results, from the summaries of the folds that this command trained and from the others'."""
        reasons = [*(each["stop_reason"] for each in own.values()), stop_reason, OTHER_TASKS]
        summary: dict[str, Any]
        with in_turn(self.recipe.run.dir):
            summaries = [own.get(number) or _finished_summary(job) for number, job in enumerate(self.jobs)]
            finished = [each for each in summaries if each and each["status"] == "finished"]
            if len(finished) == len(self.jobs):
                summary = {"status": "finished", "stop_reason": None, "metrics": self._write_results(finished)}
            else:
                summary = {"status": "stopped", "stop_reason": next(filter(None, reasons)), "metrics": {}}
            while summaries and summaries[-1] is None:
                summaries.pop()
            summary |= {"step": sum(each["step"] for each in summaries if each), "folds": summaries}
            self._put(RunFolder(self.recipe.run.dir).summary_file, partial(write_json, content=summary))
        if summary["stop_reason"] == OTHER_TASKS:
            say("This task's folds are finished. The last task of the job array to finish writes the joint results.")
        return summary

    def as_others_left_it(self) -> dict[str, Any]:
        """The summary for a task of a job array that has no fold."""
        folder = readable(self.recipe.run.dir, lambda each: [each.folds_file, each.summary_file])
        waiting = {"status": "stopped", "stop_reason": OTHER_TASKS, "step": 0, "metrics": {}, "folds": []}
        return folder.finished_summary() or waiting

    def _begin(self) -> None:
        folder = readable(self.recipe.run.dir, lambda each: [each.folds_file, *each.results])
        names = [_name(number) for number in range(len(self.jobs))]
        earlier = None if _is_damaged(folder) else folder.folds()  # Each fold still checks that it is this run's.
        if folder.is_run() or earlier not in (None, [], names):
            raise UserError(f"{folder.address} holds another run, with other folds. Set a new run.dir.")
        if earlier == [] and (stray := [path.name for path in folder.results if path.exists()]):
            raise UserError(f"{folder.address}/{stray[0]} exists, and dualtrain did not write it. Set a new run.dir.")
        if not earlier:
            self._put(
                folder.folds_file,
                partial(write_json, content={"format": FOLDS_FORMAT, "version": FOLDS_VERSION, "folds": names}),
            )

    def _write_results(self, summaries: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns the out-of-fold metrics."""
        whole = RunFolder(self.recipe.run.dir)
        folders = [readable(job.recipe.run.dir, _read_of_a_fold) for job in self.jobs]
        table, metrics = self._out_of_fold(folders, summaries)
        self._put(whole.predictions_file, partial(write_predictions, table=table))
        if self.recipe.data.image_label:
            files = [folder.image_predictions_file for folder in folders]
            self._put(whole.image_predictions_file, partial(join_tables, files))
        if self.recipe.run.report:
            folds = AllFolds(
                self.recipe.run.dir, nulled(metrics), {_name(at): each for at, each in enumerate(summaries)}
            )
            runs = list(zip(folders, summaries, strict=True))
            self._put(whole.report_file, partial(write_report, runs=runs, wholes=[folds]))
        say(f"Out of fold: {format_metrics(metrics)}")
        self._offer_to_drop_checkpoints()
        return nulled(metrics)

    def _offer_to_drop_checkpoints(self) -> None:
        folders = [] if is_remote(self.recipe.run.dir) else [RunFolder(job.recipe.run.dir) for job in self.jobs]
        if size := sum(path.stat().st_size for each in folders for path in list_checkpoints(each.checkpoints).values()):
            say(
                f"The folds' checkpoints take {format_bytes(size)}, and predicting needs none of them. "
                "The same command with run.drop_checkpoints=true deletes them."
            )

    def _out_of_fold(
        self, folders: list[RunFolder], summaries: list[dict[str, Any]]
    ) -> tuple[Predictions, dict[str, float]]:
        """The final weights' predictions, and the metrics as `evaluate` gives them.

        `loss` and the metrics of `data.image_label` are the folds' mean.
        """
        scored = Scored.joined(self.recipe.run.dir, [stored_fold(job.recipe.run.dir) for job in self.jobs])
        counted = scored.take(np.flatnonzero(scored.readable))
        evaluator = counted.evaluator()
        metrics = evaluator.measure(counted.scores) | evaluator.tuned(counted.final_scores)
        for name in summaries[0]["metrics"]:
            if name == "loss" or (name.startswith("image_") and name not in metrics):
                values, sizes = [each["metrics"][name] for each in summaries], np.bincount(counted.cases.folds)
                metrics[name] = math.nan if None in values else float(np.average(values, weights=sizes))
        tables = [read_predictions(folder.predictions_file, scored.task.score_dtype) for folder in folders]
        return Predictions.joined(tables, np.argsort(scored.cases.samples)), metrics

    def _put(self, file: Path, write: Callable[[Path], None]) -> None:
        put(self.recipe.run.dir, file.name, write)


def fold_recipes(recipe: Recipe, dataset: Dataset) -> list[Recipe]:
    """A `run.resume_from` or `model.init_from` of all folds gives each fold its own."""
    assert recipe.data.validation is not None
    splits, earlier, start = each_fold(dataset, recipe.data.validation), recipe.run.resume_from, recipe.model.init_from
    starts = begun_runs(start) if start else [None]
    if len(starts) not in (1, len(splits)):
        raise UserError(f"model.init_from has {len(starts)} folds, and this run {len(splits)}: name one of them.")
    if (
        earlier
        and each_run(earlier) == [earlier]
        and not readable(recipe.run.dir, lambda each: [each.folds_file]).folds()
    ):
        raise UserError(f"run.resume_from: {earlier} is not a run of all folds. Name the folder that holds folds.json.")
    recipes = []
    for number, split in enumerate(splits):
        source = earlier and join(earlier, _name(number))
        begun = source and readable(source, lambda _: []).is_run()
        changes = {
            "data.validation": split.model_dump(),
            "model.init_from": starts[number % len(starts)],
            "run.dir": join(recipe.run.dir, _name(number)),
            "run.resume_from": source if begun else None,
        }
        recipes.append(load_recipe(recipe, changes))
    return recipes


def _finished_summary(job: Job) -> dict[str, Any] | None:
    """Of a fold that another task or command has trained. It is refused if that was with another recipe."""
    folder = readable(job.recipe.run.dir, lambda each: [each.summary_file])
    if summary := folder.finished_summary():
        if is_shorter(folder, job.recipe):
            return None
        check_continues(folder, job.intent)
    return summary


def _is_damaged(folder: RunFolder) -> bool:
    try:
        return folder.folds_file.exists() and not folder.read_json(folder.folds_file)
    except UserError:
        return True


def _name(number: int) -> str:
    return f"fold-{number}"


def _read_of_a_fold(folder: RunFolder) -> list[Path]:
    return [
        folder.predictions_file,
        folder.image_predictions_file,
        folder.metrics_file,
        folder.plan_file,
        folder.review_file,
    ]
