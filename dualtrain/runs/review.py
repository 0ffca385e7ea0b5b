"""review.json: what the report shows of a finished run's validation. With it, a report needs no data."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from dualtrain.data.source import ImageSource
from dualtrain.errors import RunError
from dualtrain.evaluation.evaluator import ErrorAnalysis, Evaluator
from dualtrain.images.masks import Masking
from dualtrain.images.overlays import squared, with_mask
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.requests import scoring_requests
from dualtrain.loading.sampler import Share
from dualtrain.recipe.augment import Augment
from dualtrain.reporting.heat import coloured, laid_over
from dualtrain.tasks.base import Task
from dualtrain.transforms.previews import previews

FORMAT, VERSION = "dualtrain-review", 4
MISTAKES, _SIDE, _ILLUSTRATION_SIDE = 12, 224, 448
_SQUARE = Cropping((_SIDE, _SIDE), "pad", Augment())
Explained = Callable[[np.ndarray], Iterator[tuple[str, list[np.ndarray]]]]
"""For each of these samples, until it gives up: the class that it explains, and each view's saliency."""


def review(
    analysis: ErrorAnalysis,
    ids: Sequence[str],
    source: ImageSource,
    samples: np.ndarray,
    cropping: Cropping,
    explained: Explained,
    masks: dict[int, np.ndarray],
    masking: Masking | None,
) -> dict[str, Any]:
    """`ids` are those of the `samples`. `masks` has the true and the predicted mask of the worst of them."""
    worst = _worst(analysis)
    mistakes: list[dict[str, Any]] = []
    saliency = list(explained(samples[worst])) if worst else []
    for place, (row, views) in enumerate(zip(worst, _pictures(source, samples[worst]), strict=False)):
        mistakes.append({"id": ids[row], "truth": analysis.truth[row], "prediction": analysis.decisions[row]})
        view = 0
        if place < len(saliency):
            name, maps = saliency[place]
            view = int(np.argmax([each.max() for each in maps]))
            heat = _on_the_square(maps[view], cropping, source.shapes.sizes[samples[row]].reshape(-1, 2)[view])
            mistakes[-1] |= {"explained": name, "heat": _jpeg(coloured(views[view], heat / (heat.max() or 1)))}
        mistakes[-1]["jpeg"] = _jpeg(views[view])
        if masking and (pair := masks.get(int(samples[row]))) is not None:
            truth, found = (_jpeg(with_mask(views[0], squared(mask), masking)) for mask in pair)
            mistakes[-1] |= {"jpeg": truth, "found": found, "dice": 1 - float(analysis.errors[row])}
    content = {"mistakes": mistakes, "confusion": analysis.confusion, "curves": analysis.curves}
    return {"format": FORMAT, "version": VERSION, **content}


def illustrated_review(
    task: Task, evaluator: Evaluator, scores: np.ndarray, analysis: ErrorAnalysis, source: ImageSource
) -> dict[str, Any]:
    """For a task that declares its targets: its own picture of each of the worst samples."""
    cases, name, mistakes = evaluator.cases, str(evaluator.metric_names[0]), []
    for row in _worst(analysis):
        sizes = source.shapes.sizes[cases.samples[row]].reshape(-1, 2)[0]
        height, width = np.maximum(1, (sizes * _ILLUSTRATION_SIDE / sizes.max()).round()).astype(int).tolist()
        for views in _pictures(source, cases.samples[[row]], Cropping((height, width), "stretch", Augment())):
            picture = task.illustrated(views[0], cases.truth[row], scores[row])
            value = evaluator.among(np.array([row])).value(name, scores[[row]], np.empty(0))
            mistakes.append(
                {"id": cases.ids[row], "jpeg": _jpeg(picture.convert("RGB")), "caption": f"{name} {value:.3g}"}
            )
    return {"format": FORMAT, "version": VERSION, "mistakes": mistakes, "confusion": None, "curves": {}}


def _worst(analysis: ErrorAnalysis) -> list[int]:
    return [int(row) for row in np.argsort(-analysis.errors, kind="stable")[:MISTAKES] if analysis.errors[row] > 0]


def _on_the_square(heat: np.ndarray, cropping: Cropping, size: np.ndarray) -> np.ndarray:
    window, square = cropping.centred(size), _SQUARE.centred(size)
    return laid_over(heat, (window - [*square[:2], 0, 0]) / square[2], _SQUARE.size)


def _pictures(source: ImageSource, samples: np.ndarray, cropping: Cropping = _SQUARE) -> list[list[Image.Image]]:
    requests, pictures = list(scoring_requests(samples, cropping, source.shapes.sizes, Share(0, 1, 1))), []
    with suppress(RunError):  # A run that has trained is not failed for its pictures.
        for _, views in previews(source, cropping, requests, max(cropping.size)):
            pictures.append(views)
    return pictures


def _jpeg(picture: Image.Image) -> str:
    picture.save(file := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
