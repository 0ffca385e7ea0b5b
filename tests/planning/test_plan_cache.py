import pytest

import dualtrain
from dualtrain import plugins
from dualtrain.planning import plan_cache, planner

PLUGIN = """
import dualtrain, torch
@dualtrain.register("model")
def cached_net(num_classes, pretrained):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, {0}), torch.nn.Linear({0}, num_classes))
"""


@pytest.fixture
def recipe(recipe, tmp_path):
    return dualtrain.load_recipe(recipe, {"hardware.cache_dir": tmp_path / "cache"})


@pytest.fixture
def traces(monkeypatch):
    seen, choose = [], planner.choose_phase
    monkeypatch.setattr(planner, "choose_phase", lambda *arguments: seen.append(None) or choose(*arguments))
    return seen


def test_a_plan_is_traced_once_for_all_that_share_its_shapes(recipe, traces):
    first = dualtrain.plan(recipe).plan.stages
    assert dualtrain.plan(recipe, {"train.lr": 1, "train.epochs": 9, "run.seed": 3}).plan.stages == first
    dualtrain.train(recipe, {"run.stop_at_step": 1})
    assert len(traces) == 1


def test_whatever_changes_a_plan_is_traced(recipe, traces, monkeypatch):
    changes = [
        {},
        {"train.image_size": 24},
        {"train.norm_batch": 8},
        {"train.freeze": 2},
        {"train.optimizer": "adamw"},
        {"train.ema": 0.9},
        {"model.embedding": 4},
        {"augment.rotate": 5},
        {"hardware.precision": "bf16"},
        {"hardware.memory": "min"},
        {"hardware.compile": True},
        {"data.path": "not-packed"},
    ]
    for change in changes:
        dualtrain.plan(recipe, change)
    dualtrain.plan(recipe, target="t4")
    monkeypatch.setattr(plan_cache, "versions", lambda: {"torch": "another"})
    dualtrain.plan(recipe)
    assert len(traces) == len(changes) + 2


def test_an_edited_plugin_is_traced_again(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_LOADED", {})

    def weight_bytes(width):
        (tmp_path / "net.py").write_text(PLUGIN.format(width))
        return dualtrain.plan(recipe, {"model.name": "cached_net"}, plugins=tmp_path / "net.py").plan.stage.weight_bytes

    assert weight_bytes(5) - weight_bytes(4) == 4 * (768 + 1 + 3)


def test_a_damaged_or_unwritable_cache_costs_only_the_trace(recipe, tmp_path):
    expected = dualtrain.plan(recipe).plan.stages
    (entry,) = (tmp_path / "cache/plans").glob("*.json")
    for content in ("", "[]", '{"savings": 3}'):
        entry.write_text(content)
        assert dualtrain.plan(recipe).plan.stages == expected
    assert dualtrain.plan(recipe, {"hardware.cache_dir": entry / "below-a-file"}).plan.stages == expected
