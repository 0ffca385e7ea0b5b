import gc
import json

import pytest
import torch

import dualtrain
from dualtrain.commands.doctor.selftest import verdicts
from tests.support.tiny import pack_tiny, tiny_pixels, tiny_recipe

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def large_shards(tmp_path_factory):
    def pixels(index):
        return tiny_pixels(index, 128).repeat(8, axis=0).repeat(8, axis=1)

    return pack_tiny(tmp_path_factory.mktemp("large"), 64, 8, pixels=pixels)


def train(shards, run, *overrides):
    gc.collect()  # An earlier test's tensors would count as this run's.
    settings = ["hardware.backend=cuda", "train.batch_size=32", "train.norm_batch=8", "train.optimizer=adamw"]
    result = dualtrain.train(tiny_recipe(shards, run, [*settings, "train.lr=1e-4", "train.epochs=1", *overrides]))
    return json.loads((run / "plan.json").read_text())["stages"][0], result.summary


@pytest.mark.parametrize(
    ("model", "size", "memory", "compiled"),
    [
        ("efficientnet_b2", 1024, "auto", False),
        ("efficientnet_b2", 1024, "4.7GB", False),
        ("efficientnet_b2", 1024, "1.6GB", False),
        ("efficientnet_b2", 1024, "min", False),
        ("resnet50", 512, "auto", False),
        ("resnet50", 1024, "6GB", False),
        ("convnext_tiny", 1024, "14GB", False),
        ("convnext_tiny", 1024, "2GB", False),
        ("convnext_tiny", 1024, "14GB", True),
        ("vit_small_patch16_224", 512, "auto", False),
    ],
)
def test_the_prediction_is_within_a_tenth_of_the_peak_and_not_under_it(
    large_shards, tmp_path, capfd, record_property, model, size, memory, compiled
):
    overrides = f"model.name={model}", f"train.image_size={size}", f"hardware.memory={memory}"
    overrides += (f"hardware.compile={compiled}",)
    plan, summary = train(large_shards, tmp_path / "run", *overrides)
    peak = summary["peak_device_bytes"]
    figures = plan["tensor_bytes"], plan["predicted_bytes"], peak, torch.cuda.max_memory_reserved()
    record_property("tensor, predicted, peak and reserved bytes", figures)
    assert "Out of memory" not in capfd.readouterr().err
    row = verdicts.predicted_memory(plan["predicted_bytes"], peak)
    assert row.level == "ok", row


def test_a_run_goes_on_when_something_else_takes_its_memory(large_shards, tmp_path, monkeypatch, capfd):
    from dualtrain.training.monitor import Monitor

    taken, enter = [], Monitor.log_step

    def enter_and_take(self, *args, **kwargs):
        if not taken:
            taken.append(torch.empty(1_500_000_000, dtype=torch.uint8, device="cuda"))
        return enter(self, *args, **kwargs)

    monkeypatch.setattr(Monitor, "log_step", enter_and_take)
    overrides = "model.name=efficientnet_b2", "train.image_size=1024", "hardware.memory=6GB"
    plan, summary = train(large_shards, tmp_path / "run", *overrides)
    taken.clear()
    assert "Out of memory: redoing step 2" in capfd.readouterr().err
    assert (summary["status"], summary["step"]) == ("finished", 2)
    assert plan["predicted_bytes"] < 4.7e9
