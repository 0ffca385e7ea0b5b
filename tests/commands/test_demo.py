import importlib
import re

import pytest

import dualtrain
from dualtrain.cli.main import app
from dualtrain.commands.demo import prepare_demo
from tests.support.layouts import REPLICAS, run
from tests.support.results import read_log, read_summary, read_table

DEMO = importlib.import_module("dualtrain.commands.demo")


def share_correct(demo, predictions):
    """Of the validation images. Guessing gets half."""
    truth = {row["image"]: row["label"] for row in read_table(demo / "labels.csv") if row["split"] == "val"}
    predicted = {row["id"]: row["prediction"] for row in read_table(predictions)}
    return sum(predicted[image] == label for image, label in truth.items()) / len(truth)


@pytest.mark.slow
def test_the_demo_learns_in_its_budget_is_safe_to_repeat_and_needs_the_full_size(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(DEMO, "_SIDE", 256)
    assert not app(["demo", "--out", str(tmp_path)], standalone_mode=False)
    printed, accuracy = capsys.readouterr().out, share_correct(tmp_path, tmp_path / "predictions.csv")
    assert accuracy > 0.9 and f"Validation accuracy: {accuracy:.3f}" in printed
    plain, budget = map(float, re.search(r"plain step needs (\S+) MB.* budget of (\S+) MB", printed).groups())
    assert round(read_summary(tmp_path / "run")["peak_device_bytes"] / 1e6, 1) <= budget < 0.71 * plain
    assert 0 < int(re.search(r"about (\d+)% more work", printed)[1]) < 50
    log = read_log(tmp_path / "run")
    assert dualtrain.demo(tmp_path).predictions.samples == 120
    assert read_log(tmp_path / "run") == log
    shrunk = dualtrain.train(tmp_path / "recipe.yaml", {"train.image_size": 56, "run.dir": tmp_path / "shrunk"})
    assert shrunk.metrics["accuracy"] < 0.75


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ranks", pytest.param("xla", marks=pytest.mark.xla)])
def test_the_demos_recipe_learns_on_replicas(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(DEMO, "_SIDE", 64)
    run(layout, "train", prepare_demo(tmp_path), "hardware.backend=cpu", entry="dualtrain")
    assert share_correct(tmp_path, tmp_path / "run/predictions.csv") > 0.9
    checksums = read_summary(tmp_path / "run")["replica_checksums"]
    assert checksums == checksums[:1] * REPLICAS[layout]
