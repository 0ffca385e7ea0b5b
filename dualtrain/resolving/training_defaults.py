"""The rules that choose how to train: the input's shape, the batch, the learning rates and the augmentation.

docs/defaults.md gives the evidence for each, from benchmarks/defaults. No rule looks at `train.epochs`, so that a run
which is extended equals one that was longer from the start.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.splits import fold_units, folds_by_column
from dualtrain.data.tables.cells import categories
from dualtrain.loading.tiles import epoch_rows
from dualtrain.plugins import registered
from dualtrain.recipe.schema import DEFAULT_FOLDS, Model, Recipe
from dualtrain.resolving.draft import Draft
from dualtrain.tasks.kinds import task_type
from dualtrain.tasks.labels import split_rules

BACKBONE = "convnext_tiny.fb_in22k_ft_in1k"
"""The model that `init` writes."""
FOLLOW_THE_MODEL = (
    "data.fit",
    "augment.crop_scale",
    "augment.flip",
    "augment.quarter_turns",
    *(
        f"train.{name}"
        for name in ("image_size", "batch_size", "norm_batch", "lr", "lr_scale", "warmup_epochs", "clip_grad")
    ),
)
"""`init` leaves these keys out, so that they suit whichever model and size the run starts with."""
_LARGEST_SIDE = 1024
_MOST_PADDING = 0.05
_DECODER_LR = 2e-3
"""A decoder is a deep network of its own, which the higher rates of a linear head unsettle."""


@dataclass(frozen=True)
class Family:
    """Models that fine-tune alike with AdamW."""

    description: str
    lr: float
    head_lr: float


_LAMB = Family("a network with BatchNorm whose pretraining with LAMB left large weights", lr=2e-3, head_lr=6e-3)
_SMALL_WEIGHTS = Family("a small network with small weights, which a higher rate destroys", lr=1e-4, head_lr=2e-3)
_EFFICIENTNET = Family("an EfficientNet", lr=1e-3, head_lr=5e-3)
_WITH_BATCHNORM = Family("a convolutional network with BatchNorm", lr=5e-4, head_lr=5e-3)
_WITHOUT_BATCHNORM = Family("a network without BatchNorm or attention", lr=1e-4, head_lr=2e-3)
_TRANSFORMER = Family("a transformer", lr=5e-5, head_lr=2e-3)
_DINO = Family("a transformer from DINO, whose features a higher rate destroys", lr=5e-6, head_lr=2e-3)


def choose_input(draft: Draft, dataset: Dataset) -> None:
    """Give the input the images' usual size and shape, and stretch them where they would still need black bars."""
    recipe, sizes = draft.recipe, readable_sizes(dataset)
    if draft.leaves_out("train.image_size") and not (recipe.stages and all(each.image_size for each in recipe.stages)):
        usual = int(np.median(sizes.max(1)))
        limit = f", and the default is at most {_LARGEST_SIDE}" if usual > _LARGEST_SIDE else ""
        reason = f"The images' usual shape. Their longer side is usually {usual:,} px{limit}."
        draft.choose("train.image_size", input_size(recipe, sizes, min(usual, _LARGEST_SIDE)), reason)
    padding = max(_padding(sizes, stage.train.image_size) for stage in draft.recipe.stage_recipes())
    if draft.leaves_out("data.fit") and padding > _MOST_PADDING:
        draft.choose("data.fit", "stretch", f"With `pad`, {padding:.0%} of the input would be black bars.")


def readable_sizes(dataset: Dataset) -> np.ndarray:
    """The height and width of each image that could be read, as rows."""
    sizes = dataset.shapes.image_sizes
    return sizes[sizes[:, 0] > 0]


def input_size(recipe: Recipe, sizes: np.ndarray, longest: int) -> tuple[int, int]:
    """The height and width, of at most `longest`, that the model takes and that come closest to the images' shape."""
    step, takes_oblongs = size_step(recipe.model.name)
    longer, aspect = max(1, longest // step) * step, float(np.median(sizes[:, 0] / sizes[:, 1]))
    if not takes_oblongs or any(stage.augment.quarter_turns for stage in recipe.stage_recipes()):
        return longer, longer
    shorter = max(1, round(longer * min(aspect, 1 / aspect) / step)) * step
    return (longer, shorter) if aspect > 1 else (shorter, longer)


def choose_batch(draft: Draft, dataset: Dataset) -> None:
    """Fine-tuning on few samples gains from more steps, and so from smaller batches."""
    if not draft.leaves_out("train.batch_size"):
        return
    epoch = epoch_rows(draft.recipe, dataset.masks, np.arange(len(dataset)))
    samples, norm_batch = round(len(epoch) * draft.recipe.data.fraction), draft.recipe.train.norm_batch
    if draft.recipe.data.fit == "tile":  # Each has thousands of labelled pixels.
        size = 8
    elif _fine_tunes(draft.recipe.model):
        size = 8 if samples < 1000 else 16 if samples < 10_000 else 32
    else:
        size = 8 if samples < 128 else 32
    what = "tiles" if draft.recipe.data.fit == "tile" else "samples"
    reason = f"For {samples:,} {what}. It is accumulated where it does not fit."
    trained = round(samples * _trained_share(draft.recipe, dataset, epoch), 6)
    norm_batches = [stage.train.norm_batch for stage in draft.recipe.stage_recipes()]
    smallest = max([2, *(each for each in norm_batches if each != "auto")])
    while size > max(trained, smallest):
        size, reason = size // 2, f"Fewer than {size} {what} may be left for training."
    if norm_batch == "auto" or size % norm_batch == 0:
        draft.choose("train.batch_size", size, reason)


def _trained_share(recipe: Recipe, dataset: Dataset, epoch: np.ndarray) -> float:
    """About how much of the epoch the largest of the validation folds leaves."""
    validation = recipe.data.validation
    if validation is None:
        return 1
    if validation.column is None:
        units = fold_units(dataset, validation, split_rules(recipe.task))[epoch[~dataset.training_only[epoch]]]
        largest = np.unique(units, return_counts=True)[1].max(initial=1)
        others = len(epoch) - largest
        # One fold takes the largest group whole, and perhaps its share of the others too. With the 1, ten samples
        # without groups leave eight in five folds, as they should.
        left = (others + 1) * (1 - 1 / (validation.folds or DEFAULT_FOLDS))
        return float(min(others, left) / len(epoch))
    if validation.value is None:  # The column numbers the folds.
        folds = categories(dataset.column(validation.column))[1][epoch[~dataset.training_only[epoch]]]
        return float(1 - np.bincount(folds[folds >= 0]).max(initial=0) / len(epoch))
    eligible = np.flatnonzero(~dataset.training_only)
    folds, held_out = folds_by_column(dataset, validation, eligible)
    return float(1 - np.isin(epoch, eligible[folds == held_out]).mean())


def choose_fine_tuning(draft: Draft) -> None:
    """Protect pretrained weights from the large first gradients of a new head."""
    recipe, train = draft.recipe, draft.recipe.train
    if not _fine_tunes(recipe.model):
        return
    if _leaves_out_learning_rates(draft) and (family := family_of(recipe.model)):
        draft.choose("train.lr", family.lr, f"{recipe.model.name} is {family.description}.")
        head_lr = _DECODER_LR if recipe.task.has_masks else family.head_lr
        if (factor := round(head_lr / family.lr)) > 1:
            draft.choose("train.lr_scale", {"head": factor}, "The head has more to learn.")
    if draft.leaves_out("train.warmup_epochs") and train.schedule != "one_cycle":
        draft.choose("train.warmup_epochs", 0.5, "The first steps are small, while the head is still untrained.")
    if draft.leaves_out("train.clip_grad") and train.optimizer.lower() in ("adam", "adamw"):
        draft.choose("train.clip_grad", 1.0, "No single batch can undo the pretraining.")
    if (
        draft.leaves_out("augment.crop_scale")
        and task_type(recipe.task.kind).survives_cropping
        and recipe.data.fit != "tile"
        and not recipe.freezes_backbone  # Crops would rule out the feature cache.
    ):
        reason = "Mild crops only. Mirroring or recolouring may change a label, so set those keys where it can't."
        draft.choose("augment.crop_scale", (0.8, 1.0), reason)


def family_of(settings: Model) -> Family | None:
    """Tell a timm model's family by its layers and its weights' name.

    None if it can't be built, which checking the model then explains.
    """
    import timm
    import torch
    from torch.nn.modules.batchnorm import _BatchNorm

    from dualtrain.models.origins import as_architecture

    architecture = as_architecture(settings).name
    try:
        with torch.device("meta"):
            model: Any = timm.create_model(architecture)
    except Exception:
        return None
    layers, usual_tag = dict(model.named_modules()), getattr(model, "pretrained_cfg", {}).get("tag")
    weights = settings.name if "." in settings.name else f"{settings.name}.{usual_tag}"
    if any(re.search(r"(^|\.)(qkv|q|q_proj|query)$", name) for name in layers):
        return _DINO if "dino" in f"{architecture} {weights}" else _TRANSFORMER
    if not any(isinstance(layer, _BatchNorm) for layer in layers.values()):
        return _WITHOUT_BATCHNORM
    if ".lamb_" in weights:  # Theirs are a seventh as large as those of the recipes A1 to A3, which also use LAMB.
        return _SMALL_WEIGHTS
    if "efficientnet" in architecture:
        return _EFFICIENTNET
    return _LAMB if re.search(r"\.a[123]h?_", weights) else _WITH_BATCHNORM


def _fine_tunes(settings: Model) -> bool:
    """Nothing is known of a plugin's model, not even whether it is pretrained."""
    return bool(settings.pretrained or settings.init_from) and not registered("model", settings.name)


def _leaves_out_learning_rates(draft: Draft) -> bool:
    """The rates are chosen together or not at all, so that a rate which the user gives means what it says."""
    recipe = draft.recipe
    return (
        all(map(draft.leaves_out, ("train.lr", "train.lr_scale", "train.layer_decay")))
        and all(stage.lr is None for stage in recipe.stages)
        and recipe.train.optimizer.lower() in ("adam", "adamw")
        and recipe.model.lora is None
    )


def _padding(sizes: np.ndarray, frame: tuple[int, int]) -> float:
    """The share of the frames' pixels that `fit: pad` leaves black."""
    ratios = sizes[:, 0] / sizes[:, 1] * frame[1] / frame[0]
    return float(1 - np.minimum(ratios, 1 / ratios).mean())


def size_step(model: str) -> tuple[int, bool]:
    """What the sides of the model's input must be a multiple of, and whether they may differ."""
    if patch := re.search(r"patch(\d+)", model):
        return int(patch[1]) if 32 % int(patch[1]) else 32, True
    from timm.models import get_pretrained_cfg, is_model

    with suppress(RuntimeError, ValueError):
        config = get_pretrained_cfg(model) if is_model(model) and not registered("model", model) else None
        if config is not None and config.fixed_input_size:  # Its windows must tile each feature map.
            return max(config.input_size[1:]), False
    return 32, True
