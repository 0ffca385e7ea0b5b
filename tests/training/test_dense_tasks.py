"""Segmentation and the examples' tasks give one result on every layout, and resume bit for bit."""

import json
import shutil

import pytest

import dualtrain
from tests.support.dense_tasks import EXAMPLES, dense_recipes
from tests.support.own_tasks import PLUGINS
from tests.support.results import largest_difference, read_summary, read_weights
from tests.support.scenarios import observations, train_all

pytest.importorskip("segmentation_models_pytorch")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    return dense_recipes(tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize("layout", ["ranks", pytest.param("xla", marks=pytest.mark.xla)])
def test_replicas_learn_and_score_the_same_and_xla_does_not_fall_back(recipes, tmp_path, layout):
    for plugin in PLUGINS:
        shutil.copy(plugin, tmp_path)
    train_all(layout, tmp_path, recipes, replicas=2)
    for name, recipe in recipes.items():
        alone = dualtrain.train(recipe, plugins=PLUGINS)
        limit = 1e-4 if name in EXAMPLES else 1e-3
        assert largest_difference(read_weights(tmp_path / name), read_weights(alone.dir)) < limit, name
        assert read_summary(tmp_path / name)["metrics"] == pytest.approx(alone.metrics, abs=0.01), name
        assert layout != "xla" or observations(tmp_path, name)[0]["after"]["fallbacks"] == [], name


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_resumes_bit_for_bit_and_learns_the_same_in_the_least_memory(recipes, tmp_path, name):
    def trained(keys):
        return dualtrain.train(recipes[name], keys, plugins=PLUGINS).dir

    whole, broken = read_weights(trained({})), {"run.dir": tmp_path / "broken"}
    trained(broken | {"run.stop_at_step": 1})
    assert largest_difference(read_weights(trained(broken)), whole) == 0
    plans = []
    for key, value in (("micro_batch", 16), ("memory", "min")):
        run = trained({"run.dir": tmp_path / key, f"hardware.{key}": value})
        assert largest_difference(read_weights(run), whole) < 1e-4
        plans.append(json.loads((run / "plan.json").read_text())["stages"][0])
    assert [plan["accumulation"] for plan in plans] == [1, 4] and plans[1]["tensor_bytes"] < plans[0]["tensor_bytes"]
