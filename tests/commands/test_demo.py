import pytest

import dualtrain
from dualtrain.commands.demo import prepare_demo
from tests.support.layouts import REPLICAS, run
from tests.support.results import read_log, read_summary, read_table


def share_correct(demo, predictions):
    """Of the validation images. Guessing gets a third."""
    truth = {row["image"]: row["label"] for row in read_table(demo / "labels.csv") if row["split"] == "val"}
    predicted = {row["id"]: row["prediction"] for row in read_table(predictions)}
    return sum(predicted[image] == label for image, label in truth.items()) / len(truth)


@pytest.mark.slow
def test_the_demo_learns_offline_and_is_safe_to_repeat(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    output = run("python", "demo", "--out", tmp_path, entry="dualtrain", env=offline)
    accuracy = share_correct(tmp_path, tmp_path / "predictions.csv")
    assert accuracy > 0.9
    assert f"Validation accuracy: {accuracy:.3f}" in output.stdout
    log = read_log(tmp_path / "run")
    assert dualtrain.demo(tmp_path).predictions.samples == 640
    assert read_log(tmp_path / "run") == log


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ranks", pytest.param("xla", marks=pytest.mark.xla)])
def test_the_demos_recipe_learns_on_replicas(tmp_path, layout):
    run(layout, "train", prepare_demo(tmp_path), "hardware.backend=cpu", entry="dualtrain")
    assert share_correct(tmp_path, tmp_path / "run/predictions.csv") > 0.9
    checksums = read_summary(tmp_path / "run")["replica_checksums"]
    assert checksums == checksums[:1] * REPLICAS[layout]
