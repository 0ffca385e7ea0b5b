"""`Ensemble`: what a RUN argument stands for. That is a run, all folds of one, several runs, or a saved blend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dualtrain.console import tell
from dualtrain.data.dataset import Dataset
from dualtrain.dataframes import Frame
from dualtrain.errors import UserError
from dualtrain.inference.inputs import RawOptions
from dualtrain.inference.job import InferenceJob, Outputs
from dualtrain.inference.thresholds import choose_threshold
from dualtrain.inference.trained import TrainedRun
from dualtrain.recipe.task import TaskSection
from dualtrain.recipe.values import ImageSizeLike, listed
from dualtrain.runs.blend_file import SavedBlend, is_blend, read_blend
from dualtrain.runs.gallery import read_gallery
from dualtrain.runs.reading import begun_runs
from dualtrain.system.addresses import check_paths
from dualtrain.tasks.base import Gallery, Task
from dualtrain.tasks.vector import VectorTask, vector_task

Runs = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class Ensemble:
    runs: list[TrainedRun]
    teams: list[int]
    """Each run's place in the blend."""
    saved: SavedBlend | None
    flips: str

    @classmethod
    def open(cls, given: Runs, flips: str | None = None, image_size: ImageSizeLike | None = None) -> "Ensemble":
        """A blend brings the flips and the size that it was fitted with."""
        for each in listed(given):
            check_paths(run=each)
        addresses, saved = list(map(str, listed(given))), None
        if not addresses:
            raise UserError("Name at least one run.")
        if blends := list(filter(is_blend, addresses)):
            saved = read_blend(blends[0])
            if len(addresses) > 1:
                raise UserError(f"{blends[0]} is a blend, which names its own runs: give it alone.")
            addresses, flips, image_size = saved.runs, flips or saved.flips, image_size or saved.image_size
        pairs = [(place, run) for place, address in enumerate(addresses) for run in begun_runs(address)]
        runs = [TrainedRun(address, image_size) for _, address in pairs]
        for run in runs:
            if not run.encoding.main.predicts_as(runs[0].encoding.main):
                raise UserError(
                    f"{run.address} has another task or other classes than {runs[0].address}: leave one out."
                )
            if image_size and (box := run.packing.size) and max(run.recipe.train.image_size) > max(box):
                tell([f"The run's images are first shrunk to {box[0]}x{box[1]} px, so --image-size adds no detail."])
        return cls(runs, [place if saved else 0 for place, _ in pairs], saved, flips or "none")

    @property
    def settings(self) -> TaskSection:
        return self.runs[0].recipe.task

    @property
    def task(self) -> Task:
        return self.runs[0].encoding.main

    def image_task(self) -> VectorTask | None:
        """That of `data.image_label`, on which the runs must agree."""
        first = self.runs[0].encoding.image_task
        for run in self.runs[1:]:
            own = run.encoding.image_task
            if not (own.predicts_as(first) if own and first else own is first):
                raise UserError(
                    f"{run.address} has another data.image_label than {self.runs[0].address}: leave one out."
                )
        return first

    def on(self, input: str | Path | Frame | Dataset, options: RawOptions) -> InferenceJob:
        return replace(InferenceJob.on(self.runs, input, options, self.flips), teams=self.teams)

    def threshold(self, given: float | str | None) -> float:
        return choose_threshold(self.runs, given, self.saved.threshold if self.saved else None)

    def galleries(self) -> list[Gallery]:
        """Each run's, if its task uses one."""
        return [read_gallery(run.folder) for run in self.runs] if self.task.uses_gallery else []

    def scores(self, outputs: Outputs, galleries: list[Gallery]) -> np.ndarray:
        """An unreadable sample's are NaN."""
        values = [np.where(outputs.readable[:, None], each, 0) for each in outputs.values]
        if self.saved:
            blend, task = self.saved.blend, vector_task(self.task, "A blend")
            values = [task.tempered(blend(values), blend.temperature).astype(np.float32)]
        assert outputs.original_sizes is not None
        scores = self.task.in_pixels(self.task.scores(values, galleries), outputs.original_sizes)
        scores[~outputs.readable] = np.nan
        return scores

    @property
    def prior(self) -> np.ndarray:
        """The scores of a sample of which nothing is known."""
        return np.mean([run.encoding.main.prior for run in self.runs], 0)
