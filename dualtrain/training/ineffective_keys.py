"""Keys that this data, this model or this run's course leaves without an effect."""

from collections.abc import Iterator

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.shards import ShardSet
from dualtrain.data.tables.numbers import is_numeric
from dualtrain.models.optimizers import ignored_options
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.recipe.ineffective_keys import ineffective
from dualtrain.recipe.schema import Recipe
from dualtrain.tasks.encoding import WEIGHT
from dualtrain.tasks.labels import Labels
from dualtrain.tasks.vector import VectorTask
from dualtrain.training.schedule import Schedule
from dualtrain.training.state import Progress


def ineffective_for_data(recipe: Recipe, dataset: Dataset, labels: Labels) -> Iterator[str]:
    data, stages = recipe.data, recipe.stage_recipes()
    sizes, counts = (
        dataset.image_sizes.astype(np.int64),
        np.unique(labels.strata[labels.training][labels.labelled], return_counts=True)[1],
    )
    fits = all(
        (sizes[:, 0] * stage.train.image_size[1] == sizes[:, 1] * stage.train.image_size[0]).all() for stage in stages
    )
    weights = labels.task.class_weights(recipe.task) if isinstance(labels.task, VectorTask) else None
    worded = [
        each
        for each in labels.encoding.inputs
        if each.column in data.categorical and not any(map(is_numeric, each.categories or ()))
    ]
    yield from ineffective(
        recipe,
        [
            (
                "data.fit",
                fits and data.fit != "tile" and not any(stage.augment.transforms for stage in stages),
                "every image has the input's aspect",
            ),
            ("data.fraction", len(labels.training) + len(labels.validation) == len(dataset), "it keeps every sample"),
            ("data.categorical", len(worded) == len(data.categorical), "words are categories anyway"),
            ("data.blank_labels", not np.isnan(labels.truth).any(), "no label is blank"),
            ("data.weight", data.weight and (labels.targets[WEIGHT][labels.training] == 1).all(), "every weight is 1"),
            ("task.class_weights", weights is not None and np.allclose(weights, 1), "every weight is 1"),
            ("model.view_pool", dataset.shapes.views == 1, "each sample has one image"),
            ("augment.saturation augment.hue", dataset.shapes.channels == 1, "the images are grey"),
            ("train.balance", np.ptp(counts) == 0, "the classes are equally frequent"),
        ],
    )
    for entry, source in zip(data.sources, dataset.sources, strict=True):
        if isinstance(source, ShardSet) and (entry.image_feature or entry.id_feature):
            yield f"image_feature and id_feature have no effect on {entry.path}, which `pack` wrote."


def ineffective_for_model(recipe: Recipe, phase_models: list[PhaseModel]) -> Iterator[str]:
    train, model = recipe.train, recipe.model
    ignored, automatic = ignored_options(train), train.model_copy(update={"norm_batch": "auto"}).norm_group
    yield from ineffective(
        recipe,
        [
            (
                "train.norm_batch",
                not any(each.uses_batch_statistics for each in phase_models) and train.norm_batch != automatic,
                "no layer uses batch statistics",
            ),
            (
                "train.freeze",
                not any(each.survey.freezes for each in phase_models),
                "it covers no tensor that would be trained",
            ),
            (
                "train.unfreeze_epochs",
                len(phase_models) == max(1, len(recipe.stages)),
                "the stage that freezes lasts one epoch",
            ),
            (
                "train.random_freeze",
                not any(each.survey.trains_backbone for each in phase_models),
                "the whole backbone is frozen",
            ),
            (
                "train.layer_decay",
                not any(each.survey.decays_layers for each in phase_models),
                "timm counts all that is trained as one layer",
            ),
            (
                "train.lr_scale",
                not any(each.survey.scales_rates for each in phase_models),
                "it changes the learning rate of nothing that is trained",
            ),
            (
                "train.int8_activations",
                not any(each.survey.packs_activations for each in phase_models),
                "the backward pass keeps no feature map of 32 pixels",
            ),
            (
                "train.cycle_momentum",
                train.schedule == "one_cycle" and {"momentum", "betas"} <= ignored,
                f"{train.optimizer} has no momentum",
            ),
            ("model.drop_path", not phase_models[0].survey.drops_paths, f"{model.name} has no stochastic depth"),
            ("model.dropout", not phase_models[0].survey.drops_features, f"{model.name} has no dropout"),
        ],
    )
    for name in sorted(ignored & train.optimizer_args.keys()):
        yield f"train.optimizer_args.{name} has no effect, since {train.optimizer} has no such option."


def ineffective_for_schedule(recipe: Recipe, schedule: Schedule) -> Iterator[str]:
    train, steps = recipe.train, schedule.total_steps
    warm_steps = round(train.warmup_epochs * (schedule.samples // schedule.phases[0].recipe.train.batch_size))
    falls = any(at <= (steps - 1) / steps for at in train.step_at)
    yield from ineffective(
        recipe,
        [
            (
                "train.warmup_epochs",
                train.schedule != "one_cycle" and warm_steps <= (train.schedule != "cosine"),
                f"it lasts {warm_steps} step(s)",
            ),
            ("train.step_at train.step_factor", train.schedule == "step" and not falls, "no step follows a fall"),
        ],
    )
    if train.ema and train.ema > (reached := (1 + steps) / (10 + steps)):
        yield f"train.ema has no effect above {reached:.4g}, which the average's decay reaches in {steps:,} steps."


def ineffective_in_the_end(recipe: Recipe, progress: Progress, total_steps: int) -> Iterator[str]:
    train, norm = recipe.train, progress.largest_grad_norm
    yield from ineffective(
        recipe,
        [
            (
                "train.clip_grad",
                norm is not None and norm <= (train.clip_grad or 0),
                f"the gradient's norm was at most {norm or 0:.3g}",
            ),
            ("train.patience", progress.step == total_steps, "the run reached its last epoch"),
            ("train.final_weights", progress.best_step == progress.step, "the last weights were the best"),
        ],
    )
