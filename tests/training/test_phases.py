import itertools
import json
import re
import signal

import pytest
import timm
import torch
from safetensors.torch import save_file

import dualtrain
from tests.support.results import largest_difference, read_log, read_summary, read_table, read_weights
from tests.support.resumption import assert_identical, read_checkpoint
from tests.support.stage import checkpoint_steps

STAGES = [
    {"epochs": 1, "image_size": 8, "freeze": "backbone"},
    {"epochs": 2, "image_size": 12, "freeze": 3, "augment": {"mixup": 0.5, "rotate": 20}},
    {"epochs": 2, "batch_size": 32, "lr": 0.02},
]
EVERY_STEP = {"run.checkpoint_every": "0s", "run.keep_checkpoints": 100}


def states(recipe, overrides, steps):
    """The weights after each of these steps."""
    found = []
    for step in steps:
        run = dualtrain.train(recipe, overrides | {"run.stop_at_step": step}).dir
        found.append(
            {name[6:]: value for name, value in read_checkpoint(run, step).items() if name.startswith("model/")}
        )
    return found


def moved(before, after):
    return {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.slow
def test_a_staged_run_on_2_ranks_killed_at_and_between_boundaries_ends_bit_identical(stage):
    settings = {"stages": STAGES, "train.optimizer": "adamw", "train.ema": 0.9, "model.args.drop_rate": 0.2}
    settings |= {"train.schedule": "one_cycle", "train.lr": 0.01, "train.epochs": 5}
    stage.start("ranks", settings | {"run.dir": stage.folder / "unbroken"})
    assert stage.wait_for_end() == [0, 0], stage.output
    resumed = []
    for step in (2, 4, 6, 12, 13):
        stage.start("ranks", settings | EVERY_STEP, kill_after_step=step)
        assert stage.wait_for_end()[0] == -signal.SIGKILL, stage.output
        resumed += checkpoint_steps(stage.run)[-1:]
    assert resumed == [2, 4, 6, 12, 13]
    stage.start("ranks", settings)
    assert stage.wait_for_end() == [0, 0], stage.output
    assert_identical(stage.run, stage.folder / "unbroken")
    assert len(set(read_summary(stage.run)["replica_checksums"])) == 1
    assert [row["step"] for row in read_log(stage.run, "validation")] == [4, 8, 12, 14, 16]


def test_each_stage_trains_only_what_it_does_not_freeze_and_all_are_planned_first(recipe):
    found = states(recipe, {"stages": STAGES, "train.weight_decay": 0.1}, [1, 4, 12, 13])
    assert [moved(*pair) for pair in itertools.pairwise(found)] == [
        {"head"},
        {"conv", "fused", "flat", "head"},
        {"stem", "plain", "conv", "fused", "flat", "head"},
    ]
    planned = dualtrain.plan(recipe, {"stages": STAGES}).to_json()["stages"]
    assert [(each["image_size"], each["frozen"]) for each in planned] == [((8, 8), 8), ((12, 12), 3), ((16, 16), 0)]


@pytest.mark.slow
def test_a_later_stage_that_cannot_fit_is_refused_before_step_1(recipe, tmp_path):
    stages = [{"epochs": 1}, {"epochs": 1, "image_size": 1024}]
    with pytest.raises(dualtrain.UserError, match="Stage 2 of 2"):
        dualtrain.train(recipe, {"stages": stages, "hardware.memory": "2MB"})
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_stages_remedies_name_it_and_hold_once_it_has_thawed(recipe):
    stages = [{"epochs": 1, "freeze": "backbone"}, {"epochs": 2, "image_size": 512, "freeze": "backbone"}]
    settings = {"stages": stages, "train.unfreeze_epochs": 1}
    needed = dualtrain.plan(recipe, settings | {"hardware.memory": "min"}).to_json()["stages"]
    frozen, thawed = (stage["predicted_bytes"] for stage in needed[1:])
    assert frozen < thawed
    settings["hardware.memory"] = f"{(frozen + thawed) / 2e6}MB"
    with pytest.raises(dualtrain.UserError, match="Stage 2 of 2, from epoch 3") as refusal:
        dualtrain.plan(recipe, settings)
    remedies = dict(re.findall(r"^  (\S+)=(\S+): [\d.]+ MB$", str(refusal.value), re.MULTILINE))
    assert "stages.1.image_size" in remedies
    for key, value in remedies.items():
        assert len(dualtrain.plan(recipe, settings | {key: value}).to_json()["stages"]) == 3


@pytest.mark.slow
def test_a_vit_changes_its_size_and_timm_loads_the_result(recipe):
    stages = [{"epochs": 1, "image_size": 32}, {"epochs": 1, "image_size": [48, 64]}]
    run = dualtrain.train(
        recipe, {"stages": stages, "model.name": "test_vit", "train.lr": 1e-3, "train.layer_decay": 0.5}
    ).dir
    timm.create_model("test_vit", num_classes=3, img_size=(48, 64), checkpoint_path=run / "model.safetensors")
    with pytest.raises(dualtrain.UserError, match="only one size"):
        stages = [{"epochs": 1, "image_size": 32}, {"epochs": 1, "image_size": 64}]
        dualtrain.train(recipe, {"stages": stages, "model.name": "mixer_s32_224"})


def test_gradual_unfreezing_thaws_from_the_head_down(recipe, tmp_path):
    dualtrain.train(recipe, {"train.freeze": "backbone", "train.unfreeze_epochs": 2, "train.epochs": 4})
    assert [each["frozen"] for each in json.loads((tmp_path / "run/plan.json").read_text())["stages"]] == [8, 4, 0]
    stages = [{"epochs": 3}, {"epochs": 3}]
    planned = dualtrain.plan(recipe, {"train.freeze": "backbone", "train.unfreeze_epochs": 2, "stages": stages})
    assert [each["frozen"] for each in planned.to_json()["stages"]] == [8, 8, 4, 0]


@pytest.mark.parametrize("unit", ["tensor", "weight"])
@pytest.mark.parametrize("per", ["epoch", "step"])
def test_random_freezing_holds_values_still_under_decay_and_momentum_but_not_statistics(recipe, unit, per):
    settings = {"train.random_freeze": {"share": 0.5, "per": per, "unit": unit}, "train.weight_decay": 0.1}
    found = states(recipe, settings | {"train.optimizer": "adamw"}, [2, 3, 4, 5])
    names = [name for name in found[0] if name.endswith(("weight", "bias")) and not name.startswith("head")]
    held = [torch.cat([(a[name] == b[name]).flatten() for name in names]) for a, b in itertools.pairwise(found)]
    assert all(each.any() and not each.all() for each in held)
    assert torch.equal(held[0], held[1]) == (per == "epoch") and not torch.equal(held[1], held[2])
    assert unit == "tensor" or 0.4 < held[0].float().mean() < 0.6
    assert all(
        not torch.equal(found[0][name], found[1][name]) for name in found[0] if "running" in name or "head" in name
    )


def test_the_average_follows_its_formula_and_is_what_is_validated_and_saved(recipe, tmp_path, tiny_shards):
    settings, run = {"train.ema": 0.3, "train.epochs": 1}, tmp_path / "run"
    states(recipe, settings, [3])
    before, (live,), saved = read_checkpoint(run, 3), states(recipe, settings, [4]), read_weights(run)
    for name in (name for name in live if "num_batches" not in name):
        torch.testing.assert_close(saved[name], 0.3 * before[f"average/{name}"] + 0.7 * live[name])
    again = read_table(dualtrain.predict(run, tiny_shards, tmp_path / "again.csv").path)[64:]
    for row, expected in zip(again, read_table(run / "predictions.csv"), strict=True):
        assert float(row["score_red"]) == pytest.approx(float(expected["score_red"]), abs=1e-5)


def test_patience_finishes_early_with_the_best_weights(recipe, tmp_path):
    script, seen = [0.0, 0.5, 0.2, 0.3, 0.2, 0.9], {}  # The first is for the try before step 1.

    @dualtrain.register("metric", "scripted", lower_is_better=True)
    def scripted(_, scores):
        """By the weights that gave the scores. Only all 16 validation samples get a value."""
        return script[seen.setdefault(scores.tobytes(), len(seen))] if len(scores) == 16 else float("nan")

    settings = {"task.metrics": "scripted", "train.patience": 2, "train.final_weights": "best", "train.epochs": 9}
    result = dualtrain.train(recipe, settings)
    assert (result.status, result.step, result.summary["best_step"]) == ("finished", 16, 8)
    best = {name[6:]: value for name, value in read_checkpoint(result.dir, 8).items() if name.startswith("model/")}
    assert largest_difference(read_weights(result.dir), best) == 0
    # No part of the samples could choose an epoch for the others, so the figures are the last epoch's.
    assert result.metrics["loss"] == pytest.approx(read_log(result.dir, "validation")[-1]["loss"], abs=1e-6)


def test_layer_decay_slows_the_early_layers(recipe, tmp_path):
    def change(name, decay):
        settings = {"model.name": "test_vit", "train.image_size": 32, "train.optimizer": "adamw", "train.lr": 1e-3}
        first, second = states(recipe, settings | {"train.layer_decay": decay, "run.dir": tmp_path / name}, [1, 2])
        return [(second[key] - first[key]).abs().max().item() for key in ("patch_embed.proj.weight", "head.weight")]

    (stem, head), (slow_stem, same_head) = change("plain", None), change("decayed", 0.5)
    assert slow_stem < stem / 20 and same_head == pytest.approx(head, rel=0.05)


@pytest.mark.parametrize("form", ["run", "model.safetensors", "weights.pth"])
def test_init_from_starts_at_those_weights_with_no_download(recipe, tmp_path, table_shards, form, capsys):
    source = dualtrain.train(recipe).dir
    torch.save(
        {"state_dict": {f"module.{name}": value for name, value in read_weights(source).items()}},
        source / "weights.pth",
    )
    settings = {"model.init_from": source if form == "run" else source / form, "model.pretrained": True}
    settings |= {
        "train.freeze": "backbone",
        "data.path": table_shards,
        "data.label": "side",
        "run.dir": tmp_path / "next",
    }
    assert moved(read_weights(source), read_weights(dualtrain.train(recipe, settings).dir)) == {"head"}
    assert "with a new classifier" in capsys.readouterr().err


class _Runs:
    def __reduce__(self):
        return pytest.fail, ("the file's code ran",)


def test_init_from_refuses_another_model_and_runs_no_code(recipe, tmp_path):
    save_file({"stem.weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    torch.save(_Runs(), tmp_path / "code.pth")
    for name, message in [
        ("other.safetensors", "other shapes: 'stem.weight'"),
        ("code.pth", "without running its code"),
        ("gone", "neither"),
    ]:
        with pytest.raises(dualtrain.UserError, match=message):
            dualtrain.train(recipe, {"model.init_from": tmp_path / name})
