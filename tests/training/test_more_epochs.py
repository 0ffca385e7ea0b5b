"""A run that is given more epochs equals one that had them from the start."""

import json

import fsspec
import pytest

import dualtrain
from dualtrain.runs import extending
from tests.support.results import largest_difference, read_summary, read_weights
from tests.support.resumption import assert_identical
from tests.support.stage import checkpoint_steps
from tests.support.tiny import tiny_recipe

SETTINGS = {
    "train.schedule": "wsd",
    "train.optimizer": "adamw",
    "train.lr": 0.01,
    "train.ema": 0.9,
    "model.args.drop_rate": 0.2,
    "augment.crop_scale": [0.5, 1],
    "run.log_every": 3,
    "run.keep_checkpoints": 1,
    "run.trackers": [],
}


@pytest.fixture(scope="module")
def train(tiny_shards):
    def train(run, epochs, keys=()):
        length = {"train.epochs": epochs} if isinstance(epochs, int) else {"stages": epochs}
        return dualtrain.train(tiny_recipe(tiny_shards, run, SETTINGS | length | dict(keys)))

    return train


@pytest.fixture(scope="module")
def nine(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("nine"), 9).dir


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_5_epochs_raised_to_9_equal_9_and_the_first_model_is_kept(train, nine, tmp_path, capsys):
    five = read_weights(train(tmp_path, 5).dir)
    assert train(tmp_path, 9).step == 36 and "Resuming after step 12." in capsys.readouterr().err
    assert_identical(tmp_path, nine)
    assert checkpoint_steps(tmp_path) == checkpoint_steps(nine)
    assert len({json.loads((run / "run.json").read_text())["id"] for run in (tmp_path, nine)}) == 1
    assert largest_difference(read_weights(tmp_path / "epochs-5"), five) == 0
    assert dualtrain.evaluate(tmp_path / "epochs-5").metrics["accuracy"].value >= 0


@pytest.mark.slow
@pytest.mark.parametrize("stop", [5, 17], ids=["before its decay", "in its decay"])
def test_a_stopped_run_is_raised_twice(train, nine, tmp_path, stop):
    train(tmp_path, 5, {"run.stop_at_step": stop})
    train(tmp_path, 6)
    assert_identical(train(tmp_path, 9).dir, nine)


def test_the_run_in_resume_from_is_raised_and_only_read(train, nine, tmp_path):
    before, keys = contents(train(tmp_path / "first", 5).dir), {"run.resume_from": tmp_path / "first"}
    assert train(tmp_path / "second", 9, keys | {"run.stop_at_step": 30}).status == "stopped"
    assert_identical(train(tmp_path / "second", 9, keys).dir, nine)
    assert contents(tmp_path / "first") == before


def test_a_run_in_a_bucket_is_raised(train, nine, tmp_path):
    address, bucket = f"memory://{tmp_path.name}/run", fsspec.filesystem("memory")
    train(address, 5, {"hardware.cache_dir": tmp_path / "one"})
    assert_identical(train(address, 9, {"hardware.cache_dir": tmp_path / "other"}).dir, nine)
    steps = [int(name.rpartition("-")[2].partition(".")[0]) for name in bucket.glob(f"{address}/checkpoints/*")]
    assert steps == checkpoint_steps(nine) and bucket.exists(f"{address}/epochs-5/model.safetensors")


@pytest.mark.slow
def test_a_cut_while_going_back_loses_neither_run(train, nine, tmp_path, monkeypatch):
    five = read_weights(train(tmp_path, 5).dir)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(extending, "copy_unmarked", lambda *_: 1 / 0)
        train(tmp_path, 9)
    assert largest_difference(read_weights(train(tmp_path, 5).dir), five) == 0
    assert_identical(train(tmp_path, 9).dir, nine)


@pytest.mark.slow
def test_the_last_stage_is_raised(train, tmp_path):
    def stages(last):
        return [{"epochs": 2, "image_size": 8, "batch_size": 32}, {"epochs": last}]

    train(tmp_path / "raised", stages(1))
    assert_identical(train(tmp_path / "raised", stages(3)).dir, train(tmp_path / "fresh", stages(3)).dir)


@pytest.mark.slow
def test_the_best_weights_from_before_the_decay_outlive_later_best_ones(train, tmp_path, monkeypatch):
    def late_only_in_a_short_run(self, validation):
        progress = self.state.progress
        if progress.step == 4 or (self.train.epochs == 5 and progress.step == 16):
            progress.best_step = progress.step
        return progress.best_step == progress.step

    monkeypatch.setattr("dualtrain.training.early_stopping.EarlyStopping.rank", late_only_in_a_short_run)
    best = {"train.final_weights": "best"}
    assert train(tmp_path / "raised", 5, best).summary["best_step"] == 16
    assert_identical(train(tmp_path / "raised", 6, best).dir, train(tmp_path / "fresh", 6, best).dir)
    assert read_summary(tmp_path / "raised")["best_step"] == 4


@pytest.mark.slow
def test_all_folds_are_raised(train, tmp_path):
    folds = {"data.validation": {"folds": 2, "fold": "all"}}
    shorter = dualtrain.evaluate(train(tmp_path / "raised", 2, folds).dir).metrics
    stopped = train(tmp_path / "raised", 4, folds | {"run.stop_at_step": 5}).summary
    assert [fold["status"] for fold in stopped["folds"]] == ["stopped"]
    raised, fresh = (train(tmp_path / name, 4, folds).dir for name in ("raised", "fresh"))
    assert (raised / "predictions.csv").read_text() == (fresh / "predictions.csv").read_text()
    assert dualtrain.evaluate(raised / "epochs-2").metrics["loss"].value == shorter["loss"].value


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ({"train.schedule": "cosine"}, {}, "train.schedule is cosine"),
        ({"run.drop_checkpoints": True}, {}, "gone or damaged"),
        ({"train.freeze": "backbone", "train.unfreeze_epochs": 2}, {}, "unfreeze_epochs"),
        ({}, {"train.lr": 0.02}, "train.lr was 0.01 and is now 0.02"),
        ({}, {"train.epochs": 1}, "train.epochs was 2 and is now 1"),
    ],
)
def test_what_would_not_equal_a_fresh_run_is_refused_and_left_as_it_is(train, tmp_path, first, then, message):
    before = contents(train(tmp_path, 2, first).dir)
    with pytest.raises(dualtrain.UserError, match=message):
        train(tmp_path, 3, first | then)
    assert contents(tmp_path) == before


@pytest.mark.xla
def test_xla_keeps_the_checkpoint_of_a_step_that_it_does_not_log(stage):
    settings = SETTINGS | {"run.log_every": 100, "run.checkpoint_every": "1h"}
    for epochs, run in ((1, stage.run), (2, stage.run), (2, stage.folder / "fresh")):
        stage.start("xla", settings | {"train.epochs": epochs, "run.dir": run}, replicas=1)
        assert set(stage.wait_for_end()) == {0}, stage.output
        assert ("Resuming after step 2." in stage.output) == (epochs == 2 and run == stage.run)
    assert_identical(stage.run, stage.folder / "fresh")
