import json
import random
import re
import signal

import pytest
from safetensors import safe_open
from timm.optim import get_optimizer_class, get_optimizer_info, list_optimizers

import dualtrain
from tests.support.reference import train_plainly
from tests.support.results import largest_difference, read_log, read_summary, read_weights
from tests.support.resumption import assert_identical
from tests.support.stage import checkpoint_steps
from tests.support.tiny import tiny_recipe

RANDOMISED = {
    "model.args.drop_rate": 0.2,
    "augment.crop_scale": [0.5, 1],
    "augment.flip": "both",
    "train.optimizer": "adamw",
    "train.lr": 0.01,
}
# Python announces these as a checkpoint is made: begun, filled, synced, and then an older one pruned.
IN_A_WRITE = ("os.utime", "os.chmod", "os.rename", "os.remove")


@pytest.mark.slow
def test_a_run_killed_20_times_ends_bit_identical_to_an_unbroken_one(stage):
    settings = RANDOMISED | {"train.epochs": 60, "hardware.micro_batch": 4, "run.log_every": 3}
    stage.start("single", settings | {"run.dir": stage.folder / "unbroken"})
    assert stage.wait_for_end() == [0], stage.output
    settings["run.checkpoint_every"] = "0s"
    moments, resumed, cut_writes = random.Random(0), [], 0
    for life in range(21):
        newest = checkpoint_steps(stage.run)[-1:]
        event = moments.choice(IN_A_WRITE) if life % 2 else "tests.forward"
        seconds = 0 if life % 2 else moments.uniform(0, 0.03)
        kill = {"kill": {"checkpoints": moments.randint(1, 3), "event": event, "seconds": seconds}}
        stage.start("single", settings, **({"pause": 0.002, **kill} if life < 20 else {}))
        assert stage.wait_for_end() == [-signal.SIGKILL if life < 20 else 0], stage.output
        assert list(map(int, re.findall(r"Resuming after step (\d+)", stage.output))) == newest
        assert "damaged" not in stage.output
        resumed += newest
        cut_writes += any(stage.run.glob("checkpoints/.*"))
    assert len(set(resumed)) >= 10 and cut_writes >= 3
    assert_identical(stage.run, stage.folder / "unbroken")
    assert read_summary(stage.run)["best_step"] == read_summary(stage.folder / "unbroken")["best_step"]
    assert not any(stage.run.glob("checkpoints/.*"))


@pytest.mark.xla
def test_a_run_moves_from_one_process_to_8_xla_replicas_to_2_ranks_in_mid_epoch(stage, tiny_shards):
    settings = {"train.optimizer": "adamw", "train.norm_batch": "auto", "train.epochs": 3, "train.clip_grad": 1}
    stage.train_here(settings | {"run.stop_at_step": 3})
    for layout, replicas, first, last in (("xla", 8, 3, 7), ("ranks", 2, 7, 12)):
        stage.start(layout, settings | {"run.stop_at_step": last}, replicas=replicas)
        assert set(stage.wait_for_end()) == {0}, stage.output
        assert f"Resuming after step {first}." in stage.output
        checksums = read_summary(stage.run)["replica_checksums"]
        assert checksums == checksums[:1] * replicas
    unbroken = stage.train_here(settings | {"run.dir": stage.folder / "unbroken"}).dir
    plain = train_plainly(
        dualtrain.load_recipe(stage.recipe(settings), {"data.path": tiny_shards, "train.norm_batch": 16})
    )
    assert largest_difference(read_weights(stage.run), read_weights(unbroken)) < 1e-4
    assert largest_difference(read_weights(stage.run), plain.weights) < 1e-4
    assert [row["loss"] for row in read_log(stage.run)] == pytest.approx(plain.losses, abs=1e-4)
    assert [row["step"] for row in read_log(stage.run, "validation")] == [4, 8, 12]


@pytest.mark.slow
def test_two_ranks_resume_bit_identically(stage):
    settings = RANDOMISED | {"train.epochs": 2}
    for part in ({"run.dir": stage.folder / "unbroken"}, {"run.stop_at_step": 3}, {}):
        stage.start("ranks", settings | part)
        assert stage.wait_for_end() == [0, 0], stage.output
    assert "Resuming after step 3." in stage.output
    assert_identical(stage.run, stage.folder / "unbroken")


def one_optimizer_of_each_class():
    names = {}
    for name in sorted(list_optimizers(exclude_filters=["fused*", "bnb*"]), key=len):
        if not get_optimizer_info(name).second_order:
            names.setdefault(get_optimizer_class(name, bind_defaults=False), name)
    return [*names.values(), "adamuon", "lookahead_adamw"]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", one_optimizer_of_each_class())
def test_an_optimizer_resumes_bit_identically(tiny_shards, tmp_path, optimizer):
    settings = {"train.optimizer": optimizer, "train.lr": 0.01, "train.epochs": 4, "train.norm_batch": 16}
    recipe = tiny_recipe(tiny_shards, tmp_path / "run", settings | {"data.validation": None, "run.trackers": []})
    unbroken = dualtrain.train(recipe, {"run.dir": tmp_path / "unbroken"})
    dualtrain.train(recipe, ["run.stop_at_step=7"])  # Lookahead has slow weights from step 6.
    resumed = dualtrain.train(recipe)
    assert resumed.summary["dropped_steps"] == 0
    assert largest_difference(read_weights(resumed.dir), read_weights(unbroken.dir)) == 0
    assert read_log(resumed.dir) == read_log(unbroken.dir)


def test_fp16_resumes_with_its_loss_scale(recipe, tmp_path):
    def scale(run, step):
        with safe_open(run / "checkpoints" / f"step-{step:08d}.safetensors", "pt") as file:
            progress = json.loads(file.metadata()["outline"])["progress"]
        return progress["loss_scale"], progress["steps_at_scale"]

    recipe = dualtrain.load_recipe(recipe, {"hardware.precision": "fp16", "train.norm_batch": 2})
    unbroken = dualtrain.train(recipe, {"run.dir": tmp_path / "unbroken"}).dir
    run = dualtrain.train(recipe, ["run.stop_at_step=7"]).dir
    assert scale(run, 7)[0] < 2**16, "no step overflowed, so the initial scale would do as well"
    dualtrain.train(recipe)
    assert scale(run, 8) == scale(unbroken, 8)
    assert_identical(run, unbroken)


def test_rows_past_the_checkpoint_and_a_torn_one_are_logged_once(recipe, tmp_path):
    recipe = dualtrain.load_recipe(recipe, ["run.log_every=3"])
    unbroken = dualtrain.train(recipe, {"run.dir": tmp_path / "unbroken"}).dir
    run = dualtrain.train(recipe, ["run.stop_at_step=2"]).dir
    (run / "metrics.jsonl").write_text((unbroken / "metrics.jsonl").read_text()[:-20])
    assert_identical(dualtrain.train(recipe).dir, unbroken)
