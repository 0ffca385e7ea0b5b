"""review.json: what the report shows of a finished run's validation. With it, a report needs no data."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dualtrain.data.source import ImageSource
from dualtrain.errors import RunError
from dualtrain.evaluation.judging import Judged
from dualtrain.loading.framing import Framing
from dualtrain.loading.order import Share
from dualtrain.loading.previews import previews
from dualtrain.loading.requests import scoring_requests
from dualtrain.recipe.schema import Augment

FORMAT, VERSION = "dualtrain-review", 2
_MISTAKES, _SIDE = 12, 224


def review(judged: Judged, ids: Sequence[str], source: ImageSource, samples: np.ndarray) -> dict[str, Any]:
    """`ids` are those of the `samples`."""
    worst = [int(row) for row in np.argsort(-judged.errors, kind="stable")[:_MISTAKES] if judged.errors[row] > 0]
    mistakes = [
        {"id": ids[row], "truth": judged.truth[row], "prediction": judged.decisions[row], "jpeg": picture}
        for row, picture in zip(worst, _pictures(source, samples[worst]), strict=False)
    ]
    return {"format": FORMAT, "version": VERSION, "mistakes": mistakes, "confusion": judged.confusion}


def _pictures(source: ImageSource, samples: np.ndarray) -> list[str]:
    framing, pictures = Framing((_SIDE, _SIDE), "pad", Augment()), []
    requests = list(scoring_requests(samples, framing, source.shapes.sizes, Share(0, 1, 1)))
    with suppress(RunError):  # A run that has trained is not failed for its pictures.
        for _, (first, *_) in previews(source, framing, requests, _SIDE):
            first.save(jpeg := io.BytesIO(), "JPEG", quality=80)
            pictures.append(base64.b64encode(jpeg.getvalue()).decode())
    return pictures
