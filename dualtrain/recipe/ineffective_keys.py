"""Keys that are set, but that the rest of the recipe leaves without an effect."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from dualtrain.recipe.augment import Augment
from dualtrain.recipe.schema import Recipe, Stage

_DEFAULTS = Recipe.model_validate({"data": {"path": "none"}, "model": {"name": "none"}})
_SETTINGS = {
    "gamma": "augment.gamma_limit",
    "blur": "augment.blur_sigma",
    "sharpen": "augment.sharpen_amount",
    "noise": "augment.noise_sigma",
    "elastic": "augment.elastic_shift",
    "policy": "augment.policy_chance",
    "erase": "augment.erase_boxes",
}


def is_set(recipe: Recipe, key: str) -> bool:
    own, default = (reduce(getattr, key.split("."), each) for each in (recipe, _DEFAULTS))
    return bool(own != default)


def ineffective(recipe: Recipe, reasons: list[tuple[str, Any, str]]) -> Iterator[str]:
    """Each of the `reasons` is some keys, whether they are idle, and why."""
    for keys, holds, reason in reasons:
        for key in keys.split() if holds else ():
            if is_set(recipe, key):
                yield f"{key} has no effect, since {reason}."


def ineffective_keys(recipe: Recipe) -> Iterator[str]:
    data, task, model, train = recipe.data, recipe.task, recipe.model, recipe.train
    augments = [stage.augment for stage in recipe.stage_recipes()]
    joins = task.kind in ("multilabel", "multitarget") or (task.kind == "regression" and isinstance(data.label, list))
    joins |= any(each.kind == "multilabel" for each in task.auxiliary) or task.image_kind == "multilabel"
    mixes = any(each.mixes and each.mix_chance for each in augments)
    last = recipe.stages[-1].epochs if recipe.stages else train.epochs
    reasons = [
        ("data.table_key", data.table is None, "there is no data.table"),
        ("task.separator", not joins and task.separator != " ", "the task is not multilabel"),
        ("task.image_kind task.image_classes task.image_weight", not data.image_label, "there is no data.image_label"),
        ("task.image_kind task.image_classes", data.labels_only_images, "data.label is the images' label"),
        ("task.new_label", task.kind != "retrieval", "the task is not retrieval"),
        ("model.decoder", not (task.has_masks or task.has_auxiliary_masks), "the task is not segmentation"),
        ("task.dice_smoothing", not task.has_masks or task.loss == "cross_entropy", "task.loss has no Dice loss"),
        ("task.focal_gamma", task.loss != "focal", "task.loss is not focal"),
        ("task.pool", not task.pool_by, "there is no task.pool_by. Only `predict --pool-by` uses it"),
        ("task.metrics task.pool_by", data.validation is None, "there is no data.validation"),
        (
            "model.dropout",
            "drop_rate" in model.args and not (model.embedding or model.arcface),
            "model.args.drop_rate replaces it",
        ),
        ("model.drop_path", "drop_path_rate" in model.args, "model.args.drop_path_rate replaces it"),
        ("augment.mix_chance", not any(each.mixes for each in augments), "there is no augment.mixup or augment.cutmix"),
        ("augment.mixup augment.cutmix", not mixes and not recipe.augment.mix_chance, "augment.mix_chance is 0"),
        (
            "augment.policy_ops augment.policy_magnitude",
            all(each.policy != "rand" for each in augments),
            "augment.policy is not rand",
        ),
        ("model.init_ema", model.init_from is None, "there is no model.init_from"),
        ("train.step_at train.step_factor", train.schedule != "step", "train.schedule is not step"),
        ("train.step_at", train.schedule == "step" and train.step_factor == 1, "train.step_factor is 1"),
        ("train.decay_share", train.schedule != "wsd", "train.schedule is not wsd"),
        ("train.cycle_momentum", train.schedule != "one_cycle", "train.schedule is not one_cycle"),
        ("train.schedule_per_stage", len(recipe.stages) < 2, "there is only one stage"),
        (
            "train.schedule_per_stage",
            len(recipe.stages) > 1 and train.schedule == "constant" and not train.warmup_epochs,
            "the learning rate is constant",
        ),
        ("train.label_smoothing", task.kind == "regression", "the task is regression"),
        (
            "train.patience",
            (train.patience or 0) >= last + bool(recipe.stages) - 1,
            "the run ends before that many epochs can pass",
        ),
    ]
    for key, settings in _SETTINGS.items():
        reasons.append((settings, all(getattr(each, key) in (0, "none") for each in augments), f"augment.{key} is off"))
    if recipe.stages:
        for name in Stage.model_fields.keys() - {"epochs", "augment"}:
            reasons.append(
                (
                    f"train.{name}",
                    all(getattr(stage, name) is not None for stage in recipe.stages),
                    "every stage sets its own",
                )
            )
        for name in Augment.model_fields:
            reasons.append(
                (f"augment.{name}", all(name in stage.augment for stage in recipe.stages), "every stage sets its own")
            )
    yield from ineffective(recipe, reasons)
    for name in sorted(model.args.keys() & {"drop_rate", "global_pool"}) if model.pool == "gem" else ():
        yield f"model.args.{name} has no effect, since model.pool=gem replaces timm's head."
