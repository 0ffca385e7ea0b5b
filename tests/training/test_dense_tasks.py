"""Segmentation and the examples' tasks give one result on every layout, and resume bit for bit."""

import json
import shutil

import pytest

import dualtrain
from tests.support.masks import mask_recipe, pack_scenes
from tests.support.own_tasks import PLUGINS, own_recipe, pack_pictures
from tests.support.results import largest_difference, read_summary, read_weights
from tests.support.scenarios import observations, train_all

pytest.importorskip("segmentation_models_pytorch")
pytestmark = pytest.mark.slow
SHORT = {"train.optimizer": "sgd", "train.batch_size": 16, "train.norm_batch": 16}
OWN = {"train.optimizer": "sgd", "train.batch_size": 16, "train.norm_batch": 4, "train.image_size": 32}
EXAMPLES = ("boxes", "distillation", "pretraining")


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    scenes, pictures = pack_scenes(folder / "scenes"), pack_pictures(folder / "pictures")
    tiny = {"model.name": "tiny_norm_net"}
    teacher = dualtrain.train(own_recipe("multiclass", pictures, folder / "teacher", tiny)).dir
    of_masks = {"unet": SHORT, "fpn": SHORT | {"model.decoder": "fpn", "data.fit": "pad", "augment.rotate": 20}}
    own = {
        "boxes": {
            "data.label": "boxes",
            "task.args.width": 8,
            "augment": {"flip": "both", "rotate": 10, "crop_scale": [0.7, 1]},
        },
        "distillation": tiny | {"task.args.teacher": str(teacher), "model.init_from": str(teacher), "augment.mixup": 1},
        "pretraining": {"task.args.square": 8},
    }
    found = {name: mask_recipe(scenes, folder / name, keys) for name, keys in of_masks.items()}
    found |= {name: own_recipe(name, pictures, folder / name, OWN | keys) for name, keys in own.items()}
    return {name: dualtrain.load_recipe(each.model_dump(mode="json")) for name, each in found.items()}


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
