"""`dualtrain.load`: trained models that stay on a device, for your own program to call."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from dualtrain.backends.eager.apart import backend_apart
from dualtrain.backends.eager.tf32 import exact_as
from dualtrain.console import tell
from dualtrain.dataframes import Frame
from dualtrain.errors import RunError, UserError, quoted
from dualtrain.images.shapes import UnreadableImage
from dualtrain.inference.activation import ActivationMaps
from dualtrain.inference.ensemble import Ensemble, Runs
from dualtrain.inference.given import SAMPLE, given_samples
from dualtrain.inference.inputs import RawOptions, packing_for
from dualtrain.inference.job import InferenceJob, Outputs, scoring_hardware
from dualtrain.inference.masks import MaskJob
from dualtrain.inference.raw import RawSamples
from dualtrain.inference.trained import Member
from dualtrain.plugin_guard import naming_plugin_lines
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.schema import Hardware
from dualtrain.recipe.values import ImageSizeLike
from dualtrain.system.addresses import check_paths
from dualtrain.tasks.base import Gallery
from dualtrain.tasks.predictions import Predictions
from dualtrain.tasks.segmentation.windows import NotFinite

Columns = Frame | Mapping[str, Sequence[Any]] | None


class Predictor:
    """A trained model as a function from images to scores.

    Call it on a list of paths, PIL images or arrays. For a run with `data.views.by`, each is a list of those.
    `table` has a row for each item, with the columns of `data.inputs` and of `--roi-boxes`.
    """

    def __init__(self, ensemble: Ensemble, hardware: Hardware, device: str | torch.device, options: RawOptions) -> None:
        self._ensemble, self._hardware, self._options = ensemble, hardware, options
        self._backend, self._finder_of = backend_apart(device, hardware.precision), cache(ActivationMaps)
        self._networks = [run.network(self._backend) for run in ensemble.runs]
        self.classes: list[str] = list(ensemble.task.names)
        """The scores' columns. For retrieval, the identities."""
        models = [network.model for network in self._networks]
        self.module: nn.Module = models[0] if len(models) == 1 else nn.ModuleList(models).eval()
        """The trained model, or a list of them. It takes normalised images and gives logits."""

    def __call__(self, images: Iterable[Any], table: Columns = None) -> np.ndarray:
        """[images, classes]: the scores that `predict` writes."""
        return self._predictions(images, table, None).scores

    def predict(self, images: Iterable[Any], table: Columns = None, threshold: float | str | None = None) -> list[str]:
        """The column `prediction`."""
        return list(map(str, self._predictions(images, table, threshold).predictions))

    def features(self, images: Iterable[Any], table: Columns = None) -> np.ndarray:
        """The images' features, as `embed` gives them. Those of several models stand side by side."""
        return np.hstack(self._outputs(images, table, features=True).values)

    def image_scores(self, images: Iterable[Any], table: Columns = None) -> list[np.ndarray]:
        """For a run with `data.image_label`: each bag's [images, `image_classes`], in the order of `predict`'s rows."""
        if (task := self._ensemble.image_task()) is None:
            raise UserError(f"{self._ensemble.runs[0].address} was trained without data.image_label.")
        job = replace(self._job(images, table), image_task=task)
        scores = self._run(job, False).images
        assert scores is not None
        counts = [sum(file.images for file in files) for files in job.files(self._backend)]
        return [own[:count] for own, count in zip(scores, counts, strict=True)]

    @property
    def image_classes(self) -> list[str]:
        """The columns of `image_scores`."""
        return list(task.names) if (task := self._ensemble.image_task()) else []

    @cached_property
    def _galleries(self) -> list[Gallery]:
        return self._ensemble.galleries()

    @cached_property
    def _default_threshold(self) -> float:
        return self._ensemble.threshold(None)

    def _predictions(self, images: Iterable[Any], table: Columns, threshold: float | str | None) -> Predictions:
        ensemble = self._ensemble
        cut = self._default_threshold if threshold is None else ensemble.threshold(threshold)
        scores = ensemble.scores(self._outputs(images, table, ensemble.task.uses_gallery), self._galleries)
        return ensemble.task.predictions(ensemble.settings, [""] * len(scores), scores, cut)

    def _outputs(self, images: Iterable[Any], table: Columns, features: bool) -> Outputs:
        return self._run(self._job(images, table), features)

    @naming_plugin_lines()
    def _run(self, inference_job: InferenceJob, features: bool) -> Outputs:
        with exact_as(self._backend.traits.precision):
            outputs = inference_job.outputs(self._hardware, self._backend, features, self._networks)
        if not outputs.readable.all():
            raise UserError(f"Can't read {quoted(inference_job.source.ids.filter(~outputs.readable).to_pylist())}.")
        return outputs

    def _job(self, images: Iterable[Any], table: Columns) -> InferenceJob:
        ensemble = self._ensemble
        views, packing = ensemble.runs[0].recipe.data.views, ensemble.runs[0].packing
        samples = given_samples(images, table, bool(views and views.by), bool(packing.bands or packing.frames))

        def source_for(run: Member) -> RawSamples:
            views, notes = run.recipe.data.views, list[str]()
            views = views.model_copy(update={"by": [SAMPLE]}) if views and views.by else views
            source = RawSamples(samples, packing_for(run, self._options), views, notes, self._finder_of)
            tell(notes)
            return source

        return replace(InferenceJob.of(ensemble.runs, source_for, ensemble.flips), teams=ensemble.teams)


class Segmenter(Predictor):
    """A trained model as a function from images to masks, each at its image's size."""

    @naming_plugin_lines()
    def __call__(self, images: Iterable[Any]) -> list[np.ndarray]:  # type: ignore[override]
        """uint8 [height, width] of places in `classes`. Where classes overlap, 0 or 1 in [classes, height, width]."""
        work, masks = MaskJob(self._job(images, None), self._hardware), []
        with exact_as(self._backend.traits.precision):
            for sample, strips in work.masks(self._backend, self._networks):
                try:
                    mask = np.concatenate(list(strips), 1)
                except NotFinite:
                    raise RunError('The scores are not finite. Try precision="fp32".') from None
                except UnreadableImage:
                    raise UserError(f"Can't read {work.job.source.ids[sample]}.") from None
                masks.append(mask if work.masking.overlapping else mask[0])
        return masks

    predict = __call__  # type: ignore[assignment]


class TaskPredictor(Predictor):
    """A trained model of your own task, as a function from images to what that task predicts."""

    def __call__(self, images: Iterable[Any], table: Columns = None) -> list[Any]:  # type: ignore[override]
        """For each image, the lists that the column `prediction` holds as JSON."""
        return list(map(json.loads, self.predict(images, table)))


@naming_plugin_lines()
def load(
    run: Runs,
    *,
    device: str | torch.device = "auto",
    precision: str = "auto",
    flips: str | None = None,
    image_size: ImageSizeLike | None = None,
    micro_batch: int | None = None,
    roi_masks: str | Path | None = None,
    roi_run: str | Path | None = None,
    plugins: Plugins = (),
) -> Predictor:
    """Load a finished run, all folds of one, several runs, or a saved blend, onto the CPU or one GPU."""
    check_paths(roi_masks=roi_masks, roi_run=roi_run)
    hardware, _ = scoring_hardware("auto", precision, micro_batch, "load"), load_plugins(plugins)
    ensemble = Ensemble.open(run, flips, image_size)
    kind = Segmenter if ensemble.settings.has_masks else Predictor if ensemble.task.has_own_rows else TaskPredictor
    return kind(ensemble, hardware, device, RawOptions(roi_masks=roi_masks, roi_run=roi_run))
