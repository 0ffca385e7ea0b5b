"""review.json: what the report shows of a finished run's validation. With it, a report needs no data."""

import base64
import io
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np

from dualtrain.data.source import ImageSource
from dualtrain.errors import RunError
from dualtrain.loading.framing import Framing
from dualtrain.loading.order import Share
from dualtrain.loading.previews import previews
from dualtrain.loading.requests import scoring_requests
from dualtrain.recipe.schema import Augment
from dualtrain.runs.predictions import Predictions

FORMAT, VERSION = "dualtrain-review", 1
_MISTAKES, _SIDE, _CONFUSED_CLASSES = 12, 224, 20


def review(
    table: Predictions, truth: list[str], errors: np.ndarray, source: ImageSource, samples: np.ndarray, confuses: bool
) -> dict[str, Any]:
    """The first three have a row for each of the `samples`. `confuses` asks for a confusion matrix."""
    worst = [int(row) for row in np.argsort(-errors, kind="stable")[:_MISTAKES] if errors[row] > 0]
    mistakes = [
        {"id": table.ids[row], "truth": truth[row], "prediction": table.predictions[row], "jpeg": picture}
        for row, picture in zip(worst, _pictures(source, samples[worst]), strict=False)
    ]
    confusion = None
    if confuses:
        pairs = Counter(zip(truth, table.predictions, strict=True))
        blame = Counter(name for pair in pairs.elements() if pair[0] != pair[1] for name in pair)
        most = set(sorted(table.names, key=lambda name: -blame[name])[:_CONFUSED_CLASSES])
        shown = [name for name in table.names if name in most]
        counts = [[pairs[actual, predicted] for predicted in shown] for actual in shown]
        confusion = {"classes": shown, "counts": counts, "all_classes": len(table.names)}
    return {"format": FORMAT, "version": VERSION, "mistakes": mistakes, "confusion": confusion}


def _pictures(source: ImageSource, samples: np.ndarray) -> list[str]:
    framing, pictures = Framing((_SIDE, _SIDE), "pad", Augment()), []
    requests = list(scoring_requests(samples, framing, source.shapes.sizes, Share(0, 1, 1)))
    with suppress(RunError):  # A run that has trained is not failed for its pictures.
        for _, (first, *_) in previews(source, framing, requests, _SIDE):
            first.save(jpeg := io.BytesIO(), "JPEG", quality=80)
            pictures.append(base64.b64encode(jpeg.getvalue()).decode())
    return pictures
