import shutil

import pytest

import dualtrain
from tests.support.results import largest_difference, read_summary, read_weights
from tests.support.stage import checkpoint_steps
from tests.support.tiny import tiny_recipe

KEYS = {"train.ema": 0.5}
FOLDS = {"data.validation": {"folds": 3, "fold": "all"}, "train.epochs": 1}


@pytest.fixture(scope="module")
def runs(tiny_shards, tmp_path_factory):
    folder, variants = tmp_path_factory.mktemp("runs"), {"own": KEYS, "other": KEYS | {"run.seed": 1}, "folds": FOLDS}
    return {name: dualtrain.train(tiny_recipe(tiny_shards, folder / name, keys)).dir for name, keys in variants.items()}


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs["own"], tmp_path / "run")


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))


@pytest.mark.parametrize("damage", ["zeroed", "another run's"])
@pytest.mark.slow
def test_wrong_weights_are_refused_on_every_read_and_rebuilt(recipe, run, runs, tiny_shards, tmp_path, damage):
    weights = run / "model.safetensors"
    zero_the_end(weights) if damage == "zeroed" else shutil.copy(runs["other"] / weights.name, weights)
    reads = [
        lambda: dualtrain.predict(run, tiny_shards, tmp_path / "out.csv"),
        lambda: dualtrain.embed(run, tmp_path / "out.parquet"),
        lambda: dualtrain.train(recipe, {"model.init_from": run, "run.dir": tmp_path / "next"}),
        lambda: dualtrain.train(recipe, {"model.init_from": weights, "run.dir": tmp_path / "next"}),
    ]
    for read in reads[: 4 if damage == "zeroed" else 3]:
        with pytest.raises(dualtrain.UserError, match="is damaged"):
            read()
    dualtrain.train(recipe, KEYS)
    assert largest_difference(read_weights(run), read_weights(runs["own"])) == 0


@pytest.mark.parametrize("checkpoints", [True, False])
@pytest.mark.parametrize("name", ["summary.json", "predictions.csv", "review.json", "plan.json", "run.json"])
def test_a_cut_file_is_written_again_without_training(recipe, run, runs, capsys, name, checkpoints):
    cut(run / name)
    if not checkpoints:
        shutil.rmtree(run / "checkpoints")
    assert dualtrain.train(recipe, KEYS).metrics == read_summary(runs["own"])["metrics"]
    assert "Resuming after step 8." in capsys.readouterr().err
    for same in ("predictions.csv", "review.json", "metrics.jsonl"):
        assert (run / same).read_text() == (runs["own"] / same).read_text()
    assert largest_difference(read_weights(run), read_weights(runs["own"])) == 0


def test_what_cannot_be_rebuilt_is_left_as_it_is(recipe, run, runs):
    cut(run / "run.json")
    with pytest.raises(dualtrain.UserError, match=r"Can't read .*run\.json"):
        dualtrain.train(recipe, KEYS | {"train.lr": 0.2})
    shutil.copy(runs["own"] / "run.json", run)
    cut(run / "model.safetensors")
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(dualtrain.UserError, match="no checkpoint is left"):
        dualtrain.train(recipe, KEYS)


def test_another_runs_checkpoint_is_not_resumed(recipe, run, runs):
    (run / "summary.json").unlink()
    (run / "model.safetensors").unlink()
    shutil.copytree(runs["other"] / "checkpoints", run / "checkpoints", dirs_exist_ok=True)
    with pytest.raises(dualtrain.UserError, match="another run's checkpoint"):
        dualtrain.train(recipe, KEYS)


def test_more_epochs_after_a_cosine_schedule_point_to_init_from(recipe, run):
    with pytest.raises(dualtrain.UserError, match=f"began with 2 epochs.*model.init_from={run}"):
        dualtrain.train(recipe, KEYS | {"train.epochs": 3})


def test_finished_folds_offer_to_drop_their_checkpoints_and_mend_their_own_files(
    recipe, runs, tiny_shards, tmp_path, capsys
):
    run = shutil.copytree(runs["folds"], tmp_path / "run")
    cut(run / "folds.json")
    cut(run / "summary.json")
    assert dualtrain.train(recipe, FOLDS).metrics == read_summary(runs["folds"])["metrics"]
    assert "run.drop_checkpoints=true deletes them" in capsys.readouterr().err
    dualtrain.train(recipe, FOLDS | {"run.drop_checkpoints": True})
    assert not list(run.glob("*/checkpoints/*"))
    assert dualtrain.predict(run, tiny_shards, tmp_path / "out.csv").samples == 80
    assert (
        checkpoint_steps(dualtrain.train(recipe, {"run.drop_checkpoints": True, "run.dir": tmp_path / "one"}).dir) == []
    )


def test_unfinished_folds_are_called_so(recipe, runs, tiny_shards, tmp_path, capsys):
    run = shutil.copytree(runs["folds"], tmp_path / "run")
    shutil.rmtree(run / "fold-2")
    for call in (
        lambda: dualtrain.predict(run, tiny_shards, tmp_path / "out.csv"),
        lambda: dualtrain.train(recipe, FOLDS | {"model.init_from": run, "run.dir": tmp_path / "next"}),
        lambda: dualtrain.train(recipe, {"model.init_from": run, "run.dir": tmp_path / "one"}),
    ):
        with pytest.raises(dualtrain.UserError, match="is unfinished: of its 3 folds, fold-2 did not finish"):
            call()
    assert (
        "unfinished, so there is no out-of-fold score: fold-2" in dualtrain.report(run, tmp_path / "r.html").read_text()
    )
    assert "is unfinished: fold-2" in capsys.readouterr().err


def test_a_folds_predictions_that_were_sorted_are_written_again(recipe, runs, tmp_path):
    run = shutil.copytree(runs["folds"], tmp_path / "run")
    header, *rows = (run / "fold-0/predictions.csv").read_text().splitlines(keepends=True)
    (run / "fold-0/predictions.csv").write_text(header + "".join(reversed(rows)))
    dualtrain.train(recipe, FOLDS)
    assert (run / "predictions.csv").read_text() == (runs["folds"] / "predictions.csv").read_text()


def test_runs_may_be_given_as_an_iterator(runs, tmp_path):
    assert "other" in dualtrain.report(runs["own"].parent.glob("o*"), tmp_path / "r.html").read_text()
