"""One recipe gives one result, on 1 process, on 2 ranks and on 8 XLA replicas."""

import json
from functools import cache

import numpy as np
import pytest
import torch

import dualtrain
from dualtrain.runs.checkpoints import checksum
from tests.support.layouts import REPLICAS
from tests.support.reference import initial_model, train_plainly
from tests.support.results import largest_difference, read_log, read_summary, read_table, read_weights
from tests.support.scenarios import observations, train_all
from tests.support.tiny import CLASSES, pack_tiny, tiny_pixels, tiny_recipe

pytestmark = pytest.mark.slow

STEPS = 6
COMMON = {"train.batch_size": 64, "train.clip_grad": 0.5, "train.label_smoothing": 0.1, "hardware.micro_batch": 4}
UNVALIDATED = {"data.validation": None}
ADAMW = {"train.optimizer": "adamw", "train.lr": 0.01}
SCENARIOS = {
    "one_group_a_pass": {"hardware.workers": 4},
    "two_groups_a_pass": {"hardware.micro_batch": 8},
    "groups_span_two": {"train.norm_batch": 8},
    "groups_span_eight": {"train.norm_batch": 16, "hardware.micro_batch": 2},
    "frozen_middle": {"train.freeze": ["fused"], "hardware.micro_batch": 8, **ADAMW},
    "deep_grey": {},
    "augmented": {"augment.crop_scale": [0.4, 1], "augment.flip": "both", "train.image_size": [12, 10]},
    "dropout": {"model.args.drop_rate": 0.5, "train.epochs": 1, **UNVALIDATED},
    "schedule_1x": {"train.batch_size": 32, "train.epochs": 2, "run.log_every": 100, **ADAMW},
    "schedule_3x": {"train.batch_size": 32, "train.epochs": 6, "run.log_every": 100, **ADAMW},
}
ONLY_ON = {
    "groups_span_two": ("accelerate", "xla"),
    "groups_span_eight": ("xla",),
    "schedule_1x": ("xla",),
    "schedule_3x": ("xla",),
}
LAYOUTS = ["single", "accelerate", pytest.param("xla", marks=pytest.mark.xla)]


def cases(*names):
    return [
        pytest.param(layout, name, marks=[pytest.mark.xla] * (layout == "xla"))
        for layout in ("single", "accelerate", "xla")
        for name in names
        if layout in ONLY_ON.get(name, [layout])
    ]


REFERENCED = cases(
    "one_group_a_pass", "two_groups_a_pass", "groups_span_two", "groups_span_eight", "frozen_middle", "deep_grey"
)


def deep_grey_pixels(index):
    """Both bytes matter, and many values lie above 32767."""
    pixels = tiny_pixels(index).astype(np.uint16)
    return pixels[..., 0] * 256 + pixels[..., 1]


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    colour = pack_tiny(tmp_path_factory.mktemp("colour"), 192, 101)
    deep = pack_tiny(tmp_path_factory.mktemp("deep"), 192, 5, pixels=deep_grey_pixels, shard_size=7)
    assert len(list(colour.glob("*.tar"))) == 1, "fewer shards than ranks, let alone their workers"
    return {
        name: tiny_recipe(deep if name == "deep_grey" else colour, name, COMMON | overrides)
        for name, overrides in SCENARIOS.items()
    }


@pytest.fixture(scope="module")
def reference(recipes):
    return cache(lambda name: train_plainly(recipes[name]))


@pytest.fixture(scope="module")
def runs(recipes, tmp_path_factory):
    """The folder with a layout's runs. A launch that fails is not tried again for every test."""
    folders = {}

    def launch(layout):
        if layout not in folders:
            folders[layout] = tmp_path_factory.mktemp(layout)
            chosen = {name: recipe for name, recipe in recipes.items() if layout in ONLY_ON.get(name, [layout])}
            train_all(layout, folders[layout], chosen)
        return folders[layout]

    return launch


@pytest.mark.parametrize(("layout", "name"), REFERENCED)
def test_weights_and_running_statistics_equal_a_plain_loop(runs, reference, recipes, layout, name):
    expected = reference(name)
    assert max(expected.grad_norms) > recipes[name].train.clip_grad, "clipping is at work"
    assert largest_difference(read_weights(runs(layout) / name), expected.weights) < 1e-4


def test_another_norm_batch_is_another_result(reference):
    assert largest_difference(reference("one_group_a_pass").weights, reference("groups_span_two").weights) > 1e-2


@pytest.mark.parametrize(("layout", "name"), cases(*SCENARIOS))
def test_every_replica_ends_with_the_weights_that_were_saved(runs, layout, name):
    checksums = read_summary(runs(layout) / name)["replica_checksums"]
    assert checksums == [checksum(read_weights(runs(layout) / name))] * REPLICAS[layout]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_accumulation_follows_from_the_global_batch(runs, layout):
    (stage,) = json.loads((runs(layout) / "one_group_a_pass/plan.json").read_text())["stages"]
    assert (stage["micro_batch"], stage["accumulation"]) == (4, {"single": 16, "accelerate": 8, "xla": 2}[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_log_has_the_rate_loss_and_unclipped_norm_of_the_whole_batch(runs, reference, layout):
    rows, expected = read_log(runs(layout) / "one_group_a_pass"), reference("one_group_a_pass")
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    assert [row["lr"] for row in rows] == pytest.approx(expected.rates)
    assert [row["loss"] for row in rows] == pytest.approx(expected.losses, abs=1e-4)
    assert [row["grad_norm"] for row in rows] == pytest.approx(expected.grad_norms, rel=1e-3)


@pytest.mark.parametrize(("layout", "name"), cases("one_group_a_pass", "two_groups_a_pass"))
def test_101_validation_samples_count_once_each(runs, reference, layout, name):
    rows, expected = read_table(runs(layout) / name / "predictions.csv"), reference(name)
    assert [row["id"] for row in rows] == [f"{index:04d}.png" for index in range(192, 293)]
    for row in rows:
        assert [float(row[f"score_{label}"]) for label in CLASSES] == pytest.approx(
            expected.scores[row["id"]], abs=1e-4
        )
    assert read_summary(runs(layout) / name)["metrics"]["accuracy"] == expected.accuracy


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_frozen_norm_behind_a_trainable_layer_stays_bit_identical(runs, recipes, layout):
    before = initial_model(recipes["frozen_middle"]).state_dict()
    after = read_weights(runs(layout) / "frozen_middle")
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if name.startswith("fused.")}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_augmentation_does_not_depend_on_the_layout(runs, recipes, layout, tmp_path):
    alone = dualtrain.train(recipes["augmented"], {"run.dir": tmp_path, "hardware.micro_batch": 32})
    assert largest_difference(read_weights(runs(layout) / "augmented"), read_weights(alone.dir)) < 1e-4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_pass_of_every_replica_has_its_own_dropout_mask(runs, layout):
    passes = 4 * 16 // REPLICAS[layout]
    masks = np.concatenate([seen["masks"][-passes:] for seen in observations(runs(layout), "dropout")])
    assert len(np.unique(masks, axis=0)) == len(masks) == 4 * 16
    assert 0.4 < masks.mean() < 0.6


def test_ranks_exchange_nothing_between_the_passes_of_a_step(runs):
    for seen in observations(runs("accelerate"), "one_group_a_pass"):
        steps = np.reshape([entry["collectives"] for entry in seen["passes"][-STEPS * 8 :]], (STEPS, 8))
        assert (np.diff(steps, axis=1) == 0).all()
        assert steps[2, 0] - steps[1, 0] == 2, "one reduction of the gradients, and one of the statistics"


@pytest.mark.xla
def test_three_times_the_epochs_need_no_more_compilations(runs):
    """Both run in one process, so the longer one finds all that the shorter one compiled."""
    short, long = (observations(runs("xla"), name)[0] for name in ("schedule_1x", "schedule_3x"))
    assert len(long["steps"]) - len(short["steps"]) == 24
    assert short["after"]["compilations"] > short["before"]["compilations"]
    assert long["after"]["compilations"] == short["after"]["compilations"]


@pytest.mark.xla
@pytest.mark.parametrize("name", SCENARIOS)
def test_no_operator_falls_back_to_the_cpu(runs, name):
    assert observations(runs("xla"), name)[0]["after"]["fallbacks"] == []


@pytest.mark.xla
def test_the_device_is_not_read_between_logs(runs):
    """Only the ends of epochs log, and a fresh trace reads its seeds. Each count is taken before its step logs."""
    steps = observations(runs("xla"), "schedule_3x")[0]["steps"]
    reads, traces = (np.reshape([entry[name] for entry in steps], (6, 6)) for name in ("reads", "traces"))
    quiet = np.ptp(traces, axis=1) == 0
    assert quiet.sum() >= 2 and (np.diff(reads[quiet], axis=1) == 0).all()
    assert (np.diff(reads[:, -1]) > 0).all()
