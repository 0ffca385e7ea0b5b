"""No key is silently without effect: changing one changes the weights, or a message names it."""

import random

import pytest

import dualtrain
from dualtrain.errors import Diverged
from dualtrain.recipe.comparison import learning_settings
from dualtrain.runs.folder import RunFolder
from tests.support.results import read_weights
from tests.support.tiny import tiny_recipe

KINDS = [
    {"data.label": "label"},
    {"task.kind": "binary", "data.label": "secret"},
    {"task.kind": "multilabel", "data.label": "tags"},
    {"task.kind": "regression", "data.label": "amount"},
]
CHANGES = {
    "data.table_key": "image",
    "data.where": {"side": "L"},
    "data.views": {"by": ["image"], "count": 2},
    "data.label": "is_red",
    "data.image_label": "side",
    "task.image_kind": "binary",
    "task.image_classes": ["R", "L"],
    "task.image_weight": 2,
    "data.inputs": ["age"],
    "data.categorical": ["age"],
    "data.fraction": 0.6,
    "data.fit": "crop",
    "data.validation": {"folds": 3},
    "task.kind": "multilabel",
    "task.positive": "no",
    "task.separator": "|",
    "task.new_label": "other",
    "task.loss": "focal",
    "task.focal_gamma": 3,
    "task.dice_smoothing": 0.1,
    "task.class_weights": "balanced",
    "task.auxiliary": [{"label": "side"}],
    "task.pool": "max",
    "model.name": "test_resnet",
    "model.args": {"drop_rate": 0.3},
    "model.view_pool": "max",
    "model.dropout": 0.2,
    "model.drop_path": 0.2,
    "model.pool": "gem",
    "model.decoder": "fpn",
    "model.embedding": 4,
    "model.arcface": {},
    "augment.crop_scale": [0.5, 1],
    "augment.flip": "both",
    "augment.quarter_turns": True,
    **dict.fromkeys([f"augment.{name}" for name in ("rotate", "shear")], 10),
    **dict.fromkeys(
        [f"augment.{name}" for name in ("zoom", "shift", "brightness", "contrast", "saturation", "hue")], 0.2
    ),
    **dict.fromkeys([f"augment.{name}" for name in ("erase", "mixup", "cutmix", "mix_chance")], 0.5),
    **dict.fromkeys([f"augment.{name}" for name in ("gamma", "blur", "sharpen", "noise", "elastic")], 0.5),
    **dict.fromkeys([f"augment.{name}" for name in ("gamma_limit", "blur_sigma", "sharpen_amount")], 3),
    **dict.fromkeys([f"augment.{name}" for name in ("noise_sigma", "elastic_shift")], 0.1),
    **dict.fromkeys([f"augment.{name}" for name in ("policy_ops", "policy_magnitude", "erase_boxes")], 4),
    "augment.policy": "rand",
    "augment.policy_chance": 0.5,
    "augment.custom": ["darker"],
    "augment.transforms": ["halved"],
    "data.label_map": {"green": "blue", "no": "maybe", "warm": "red", "150": "160"},
    "data.blank_labels": "ignore",
    "data.weight": "soft_red",
    "model.init_ema": False,
    "model.mean": 0.2,
    "model.std": 0.2,
    "model.lora": {"layers": "*"},
    "train.lr_scale": {"backbone": 0.5},
    "train.image_size": [12, 20],
    "train.batch_size": 8,
    "train.norm_batch": 8,
    "train.epochs": 3,
    "train.optimizer": "adamw",
    "train.optimizer_args": {"momentum": 0.5},
    "train.lr": 0.03,
    "train.weight_decay": 0.2,
    "train.layer_decay": 0.5,
    "train.schedule": "step",
    "train.schedule_per_stage": True,
    "train.decay_share": 0.8,
    "train.step_at": [0.3],
    "train.step_factor": 0.5,
    "train.cycle_momentum": [0.5, 0.6],
    "train.warmup_epochs": 1,
    "train.clip_grad": 5,
    "train.label_smoothing": 0.1,
    "train.freeze": "backbone",
    "train.unfreeze_epochs": 1,
    "train.random_freeze": {"share": 0.5},
    "task.classes": ["red", "green", "blue"],
    "train.balance": 1,
    "train.ema": 0.9,
    "train.patience": 1,
    "train.final_weights": "best",
    "train.int8_activations": True,
    "run.seed": 1,
    "stages": [{"epochs": 1, "lr": 0.05}, {"epochs": 1, "lr": 0.02, "image_size": 12}],
}
SCORING = {"task.metrics", "task.pool_by"}
"""They change the figures. So do `hardware` and the rest of `run`, which by design change no weight."""
TESTED_ELSEWHERE = {"model.pretrained", "model.init_from", "data.table_missing", "task.args"}
"""They need files."""


def test_every_key_that_decides_the_result_is_drawn(recipe):
    assert learning_settings(recipe).keys() | {"stages", "task.classes"} == CHANGES.keys() | SCORING | TESTED_ELSEWHERE


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_changing_one_key_changes_the_weights_or_draws_a_message(table_shards, tmp_path, capsys, seed):
    dualtrain.register("augmentation", "darker")(lambda images, _: images * 0.8)
    dualtrain.register("transform", "halved")(lambda image, _: image // 2)
    draws, runs = random.Random(seed), iter(range(10**6))

    def outcome(keys):
        capsys.readouterr()
        try:
            run = dualtrain.train(tiny_recipe(table_shards, tmp_path / str(next(runs)), keys | {"run.trackers": []}))
        except (dualtrain.UserError, Diverged) as error:
            return None, str(error)
        weights = {name: tensor.tolist() for name, tensor in read_weights(run.dir).items()}
        return (weights, RunFolder(run.dir).card().classes), capsys.readouterr().err  # A key may only rename a class.

    before = None
    while before is None:
        drawn = draws.sample(sorted(CHANGES.keys() - {"model.name", "data.label", "task.kind"}), 6)
        base = KINDS[seed % len(KINDS)] | {key: CHANGES[key] for key in drawn}
        before, _ = outcome(base)
    silent = []
    # Between them, two seeds change every key.
    for key in (key for key in sorted(CHANGES)[seed % 2 :: 2] if base.get(key) != CHANGES[key]):
        after, said = outcome(base | {key: CHANGES[key]})
        messages = [line for line in said.splitlines() if "no effect" in line]
        if after == before and not any(key in line for line in messages):
            silent.append(key)
        assert after in (before, None) or not any(f"Note: {key} has no effect, " in line for line in messages), (
            base,
            key,
        )
    assert silent == [], base
