"""Comparing predicted masks with the true ones at full resolution, strip by strip."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from dualtrain.backends.exchange import on_writer
from dualtrain.backends.protocol import Backend
from dualtrain.data.masks import Masks
from dualtrain.evaluation.scoring import Scores
from dualtrain.images.masks import IGNORE, Masking, nearest
from dualtrain.images.rasters import Rectangle
from dualtrain.images.shapes import UnreadableImage
from dualtrain.loading.loader import Loader
from dualtrain.tasks.segmentation.evaluator import dice_losses
from dualtrain.tasks.segmentation.windows import MaskPredictor, NotFinite, Stopped, Strips

_KEPT_PICTURES, _PICTURE_SIDE = 12, 448


def score_masks(
    masking: Masking,
    probabilities: Callable[[Tensor], Tensor],
    scored: list[int],
    network: Callable[..., Tensor],
    backend: Backend,
    loader: Loader,
    samples: np.ndarray,
    inputs: np.ndarray | None,
    micro_batch: int,
    flags: Callable[[], list[float]] | None = None,
    should_stop: Callable[[Sequence[float]], bool] = any,
    carried_width: int = 0,
) -> Scores | None:
    """A `Scorer`. The first replica also keeps small copies of the masks of the worst images."""
    masks, flags = loader.masks, flags or (lambda: [float(backend.interrupted())])
    predictor = MaskPredictor(
        masking, lambda batch: probabilities(network(batch)), backend, loader, micro_batch, flags, should_stop
    )
    rows: list[Any] = [None] * len(samples)
    worst: list[tuple[float, int, np.ndarray]] = []
    try:
        for place, strips in predictor.masks(samples, masks.sizes[samples]):
            sample = int(samples[place])
            try:
                counts, small = _compared(masks, masking, sample, strips)
            except UnreadableImage as error:
                rows[place] = [np.nan] * 2 * len(masking.classes) if isinstance(error, NotFinite) else None
                continue
            rows[place] = counts.tolist()
            truth = masks.masking.translated_counts(masks.counts[[sample]], masking)
            worst.append((dice_losses(counts[None], truth, scored)[0], sample, small))
            worst = sorted(worst, key=lambda each: -each[0])[:_KEPT_PICTURES]
    except Stopped:
        return None
    rows = on_writer(backend, lambda: rows)
    values = np.array([row or [0] * 2 * len(masking.classes) for row in rows], np.float64)
    return Scores(values, np.array([row is not None for row in rows]), {sample: small for _, sample, small in worst})


def _compared(masks: Masks, masking: Masking, sample: int, strips: Strips) -> tuple[np.ndarray, np.ndarray]:
    """The sample's scores, and its true and its predicted mask in small, as [2, planes, height, width]."""
    size = masks.sizes[sample].tolist()
    rows, columns = (nearest(max(1, round(side * min(1, _PICTURE_SIDE / max(size)))), side) for side in size)
    counts, small, top = np.zeros(2 * len(masking.classes), np.int64), [], 0
    for strip in strips:
        truth = masks.masking.translated(masks.mask(sample, Rectangle(top, 0, *strip.shape[1:])), masking)
        known = np.where(truth == IGNORE, np.uint8(IGNORE), strip)
        counts += [*masking.counts(np.where(truth == strip, known, np.uint8(IGNORE))), *masking.counts(known)]
        own = rows[(rows >= top) & (rows < top + strip.shape[1])] - top
        small.append(np.stack([truth[:, own][:, :, columns], strip[:, own][:, :, columns]]))
        top += strip.shape[1]
    return counts, np.concatenate(small, 2)
