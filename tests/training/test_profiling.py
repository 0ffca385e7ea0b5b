import json
import time

import pytest
import torch

import dualtrain
from dualtrain.layers.winograd import convolve
from dualtrain.loading.loader import Loader
from dualtrain.training.profiling import profiled
from tests.support.results import largest_difference, read_weights
from tests.support.tiny import tiny_recipe


@pytest.mark.slow
def test_a_profile_shows_a_slow_loader_and_changes_no_weight(tiny_shards, tmp_path, monkeypatch, capsys):
    plain, batches = dualtrain.train(tiny_recipe(tiny_shards, tmp_path / "plain")).dir, Loader.batches
    monkeypatch.setattr(Loader, "batches", lambda *given: (time.sleep(0.02) or batch for batch in batches(*given)))
    settings = {"hardware.profile": True, "hardware.micro_batch": 4}
    run = dualtrain.train(tiny_recipe(tiny_shards, tmp_path / "slow", settings)).dir
    seconds = json.loads((run / "profile.json").read_text())["seconds_per_step"]
    whole = seconds.pop("all")
    assert seconds["waiting for data"] >= 4 * 0.02 and seconds["convolutions"] > 0
    assert sum(seconds.values()) == pytest.approx(whole, rel=0.01)
    names = [event["name"] for event in json.loads((run / "trace.json").read_text())["traceEvents"]]
    assert sum(name.startswith("ProfilerStep") for name in names) == 3
    assert "A step takes" in capsys.readouterr().err
    assert largest_difference(read_weights(plain), read_weights(run)) == 0


def test_a_run_too_short_to_profile_says_so(tiny_shards, tmp_path, capsys):
    settings = {"hardware.profile": True, "run.stop_at_step": 3}
    run = dualtrain.train(tiny_recipe(tiny_shards, tmp_path / "run", settings)).dir
    assert "needs 5 steps" in capsys.readouterr().err and not (run / "profile.json").exists()


def test_the_products_inside_a_convolution_count_as_convolution(tmp_path):
    x, weight = torch.ones(1, 2, 4, 4), torch.ones(2, 2, 3, 3, requires_grad=True)
    with profiled(tmp_path, print) as after_step:
        for _ in range(5):
            convolve(x, weight, None).sum().backward()
            after_step()
    seconds = json.loads((tmp_path / "profile.json").read_text())["seconds_per_step"]
    assert seconds["convolutions"] > 0 and "matrix products" not in seconds
