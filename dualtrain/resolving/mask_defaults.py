"""Choosing the task and the input for shards that were packed with masks."""

import math

from dualtrain.data.dataset import Dataset
from dualtrain.data.masks import Masks
from dualtrain.errors import UserError
from dualtrain.packing.masks.opening import COLUMN
from dualtrain.resolving.draft import Draft
from dualtrain.resolving.training_defaults import size_step
from dualtrain.tasks.segmentation import Segmentation

_NORMALISED_PIXELS = 4 * 1024**2


def choose_segmentation(draft: Draft, images: Dataset) -> None:
    """Masks are learned, unless the recipe names another column or another kind of task."""
    recipe = draft.recipe
    means_masks = draft.leaves_out("data.label") or recipe.data.label == COLUMN
    if images.packing.masking and means_masks and draft.leaves_out("task.kind") and not recipe.task.auxiliary:
        draft.choose("task.kind", Segmentation.kind, "The shards were packed with masks.")
    if not draft.recipe.task.has_masks:
        if recipe.data.fit == "tile":
            raise UserError("data.fit=tile needs masks. To classify tiles, pack with --patches.")
        return
    if images.masks is None:
        raise UserError("Segmentation needs masks in every entry of data.path. Pack with `dualtrain pack --masks`.")
    if draft.leaves_out("data.label"):
        draft.choose("data.label", COLUMN, "It stands for the masks.")
    for key, value, reason in Segmentation.tile_defaults(draft.recipe, images.masks, size_step(recipe.model.name)[0]):
        if draft.leaves_out(key):
            draft.choose(key, value, reason)
    if draft.leaves_out("task.dice_smoothing") and recipe.task.loss != "cross_entropy":
        reason = "The rarest class's share of the pixels, so that a sample with little of it does not sway the loss."
        draft.choose("task.dice_smoothing", _rarest_share(images.masks), reason)


def _rarest_share(masks: Masks) -> float:
    labelled = masks.sizes.prod(1, dtype=float) if masks.masking.overlapping else masks.counts
    shares = masks.counts.sum(0) / max(labelled.sum(), 1)
    marked = [share for share in shares[masks.masking.marked] if share]
    return float(f"{min(marked, default=0):.2g}")


def choose_norm_batch(draft: Draft) -> None:
    """Images that share BatchNorm's statistics are in memory together, with the decoder's maps at full resolution."""
    stages = [stage.train for stage in draft.recipe.stage_recipes()]
    most = max(2, _NORMALISED_PIXELS // max(math.prod(each.image_size) for each in stages))
    if (
        (draft.recipe.task.has_masks or draft.recipe.task.has_auxiliary_masks)
        and draft.leaves_out("train.norm_batch")
        and most < min(each.norm_group for each in stages)
    ):
        size = max(size for size in range(1, most + 1) if not any(each.batch_size % size for each in stages))
        draft.choose("train.norm_batch", size, "A few large images give BatchNorm enough pixels, in less memory.")
