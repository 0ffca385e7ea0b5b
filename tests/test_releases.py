"""All that earlier releases stored still opens, and gives the results that those releases gave."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import dualtrain
from tests.support.releases import FIXTURES, RELEASES, copy_release
from tests.support.results import largest_difference, read_summary, read_table, read_weights

TOLERANCE = 1e-4
"""Another CPU or version of torch rounds differently. One step moves the weights a hundred times as far."""


def stored(pattern):
    """Each release with the name of each of its files or folders that match."""
    return [(release, path.stem) for release in RELEASES for path in sorted((FIXTURES / release).glob(pattern))]


@pytest.fixture(autouse=True)
def _inside_a_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_release(release, tmp_path))


def scores_of(rows):
    return np.array([[float(cell) for name, cell in row.items() if name.startswith("score_")] for row in rows])


def assert_same_predictions(path, expected_path):
    rows, expected = read_table(path), read_table(expected_path)
    assert [(row["id"], row["prediction"]) for row in rows] == [(row["id"], row["prediction"]) for row in expected]
    for name in (name for name in expected[0] if name.startswith("score_")):
        assert [float(row[name]) for row in rows] == pytest.approx([float(row[name]) for row in expected], abs=1e-3)


@pytest.mark.parametrize(("release", "name"), stored("shards*"))
def test_shards_open_whole(name):
    found = dualtrain.inspect(name)
    manifest = json.loads(Path(name, "manifest.json").read_text())
    assert found.samples == sum(shard["samples"] for shard in manifest["shards"])
    assert found.unreadable == {} and found.changed_shards == []


@pytest.mark.parametrize(("release", "name"), stored("stopped/*"))
def test_the_same_command_resumes_a_stopped_run_to_the_weights_of_its_release(name):
    run = dualtrain.train(f"recipes/{name}.yaml")
    for folder in [run.dir / f"fold-{fold}" for fold in range(3)] if name == "folds" else [run.dir]:
        expected = load_file(f"expected/{name}{f'-{folder.name}' if name == 'folds' else ''}.safetensors")
        assert largest_difference(read_weights(folder), expected) < TOLERANCE
    assert run.status == "finished"
    assert_same_predictions(run.dir / "predictions.csv", f"expected/{name}.csv")


@pytest.mark.parametrize("release", RELEASES)
def test_the_same_command_leaves_a_finished_run_as_it_is():
    weights, metrics = read_weights("runs/finished"), read_summary("runs/finished")["metrics"]
    assert dualtrain.train("recipes/finished.yaml").metrics == metrics
    assert largest_difference(read_weights("runs/finished"), weights) == 0


@pytest.mark.parametrize("name", ["finished", "retrieval", "all-folds"])
@pytest.mark.parametrize("release", RELEASES)
def test_predict_gives_what_the_release_gave(name):
    dualtrain.predict(f"runs/{name}", "images", "now.csv", backend="cpu")
    assert_same_predictions("now.csv", f"expected/{name}.csv")


@pytest.mark.parametrize("release", RELEASES)
def test_load_gives_the_scores_and_features_that_the_release_gave():
    model, expected = dualtrain.load("runs/finished", device="cpu"), read_table("expected/finished.csv")
    images = sorted(Path("images").iterdir())
    scores = [[float(row[f"score_{name}"]) for name in model.classes] for row in expected]
    assert model(images) == pytest.approx(np.array(scores), abs=TOLERANCE)
    features = pq.read_table("features.parquet")["features"].to_pylist()
    assert model.features(images) == pytest.approx(np.array(features), abs=TOLERANCE)


@pytest.mark.parametrize("release", RELEASES)
def test_evaluate_gives_the_accuracy_of_the_stored_predictions():
    labels = {Path(row["image"]).stem: row["label"] for row in read_table("labels.csv")}
    rows = read_table("runs/finished/predictions.csv")
    accuracy = np.mean([row["prediction"] == labels[Path(row["id"]).stem] for row in rows])
    assert dualtrain.evaluate("runs/finished").metrics["accuracy"].value == pytest.approx(accuracy)
    assert read_summary("runs/finished")["metrics"]["accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize("release", RELEASES)
def test_a_report_shows_every_run_with_its_plan_and_review(capsys):
    assert "data:image" in dualtrain.report("runs/finished", "one.html").read_text()  # The review's pictures.
    runs = ["runs/finished", "runs/retrieval", "stopped/views", "stopped/folds"]
    page = dualtrain.report(runs, "all.html").read_text()
    assert all(run in page for run in runs) and "damaged" not in capsys.readouterr().err


@pytest.mark.parametrize("source", ["runs/finished", "stopped/default-split"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_run_serves_as_the_start_of_another(source):
    keys = {"model.init_from": source, "run.dir": "next", "train.freeze": "backbone", "data.validation": None}
    weights = read_weights(dualtrain.train("recipes/second.yaml", keys).dir)
    given = load_file(max(Path(source, "checkpoints").iterdir()))
    (name,) = (name for name in given if name.endswith("stem.weight") and name.startswith("model"))
    assert torch.equal(weights["stem.weight"], given[name])


@pytest.mark.parametrize("release", RELEASES)
def test_features_serve_a_probe():
    keys = {"data.validation": {"column": "split", "value": "val"}}
    assert dualtrain.probe("recipes/finished.yaml", "features.parquet", "probe.csv", keys).metrics["accuracy"] > 0.6


@pytest.mark.parametrize("release", ["ae13d9b"])
def test_a_blend_predicts_what_the_release_did():
    dualtrain.predict("blend.json", "images", "now.csv", backend="cpu")
    assert_same_predictions("now.csv", "expected/blend.csv")


@pytest.mark.parametrize("release", ["ae13d9b"])
def test_an_export_gives_the_scores_of_its_run():
    session = pytest.importorskip("onnxruntime").InferenceSession("export.onnx")
    images = [np.asarray(Image.open(path)) for path in sorted(Path("images").iterdir())]
    scores = [session.run(None, {session.get_inputs()[0].name: image[None]})[0][0] for image in images]
    assert np.array(scores) == pytest.approx(scores_of(read_table("expected/finished.csv")), abs=TOLERANCE)


@pytest.mark.parametrize("release", RELEASES)
def test_a_runs_own_recipe_file_resumes_it():
    run = dualtrain.train("stopped/default-split/recipe.yaml", {"run.stop_at_step": None})
    assert largest_difference(read_weights(run.dir), load_file("expected/default-split.safetensors")) < TOLERANCE
    assert dualtrain.train("recipes/default-split.yaml").metrics == run.metrics


@pytest.mark.parametrize("release", RELEASES)
def test_a_new_run_keeps_the_split_of_an_old_one_even_if_its_data_have_moved():
    Path("shards").rename("moved")
    keys = {"data": {"path": "moved"}, "model.init_from": "runs/finished", "run.dir": "next"}
    rows = read_table(dualtrain.train("recipes/second.yaml", keys).dir / "predictions.csv")
    assert [row["id"] for row in rows] == [row["id"] for row in read_table("runs/finished/predictions.csv")]


@pytest.mark.parametrize("release", ["3ca17b0"])
def test_a_run_that_took_no_for_true_is_told_how_to_go_on():
    record = json.loads((path := Path("stopped/views/run.json")).read_text())
    record["recipe"]["train"]["optimizer_args"] = {"nesterov": "no"}
    path.write_text(json.dumps(record))
    with pytest.raises(dualtrain.UserError, match=r"was \{'nesterov': True\}.*model.init_from="):
        dualtrain.train("recipes/views.yaml", {"train.optimizer_args.nesterov": "no"})
    assert dualtrain.train("recipes/views.yaml", {"train.optimizer_args.nesterov": "true"}).status == "finished"
