"""The input's shape, the batch and the learning rates that the resolver chooses."""

import numpy as np
import pytest
import timm
from safetensors.torch import save_file

import dualtrain
from dualtrain.resolving.resolver import resolve
from tests.support.results import read_weights
from tests.support.scans import save_set


def packed(folder, *sizes):
    table = save_set(
        folder, [np.full(size, index, np.uint8) for index, size in enumerate(sizes * 2)], label="ab" * len(sizes)
    )
    return dualtrain.pack(table, folder / "shards").path


def chosen(shards, model, keys=(), learns=True):
    content = {"data": {"path": shards}, "model": {"name": model}}
    return resolve(dualtrain.load_recipe(content, dict(keys)), learns=learns).recipe


@pytest.mark.parametrize(
    ("sizes", "model", "keys", "frame", "fit"),
    [
        ([(200, 300)], "resnet18", {}, (192, 288), "pad"),
        ([(300, 200)], "vit_small_patch14_dinov2", {}, (294, 196), "pad"),
        ([(1024, 2048)], "resnet18", {}, (512, 1024), "pad"),
        ([(200, 300)], "levit_128", {}, (224, 224), "stretch"),
        ([(200, 300)], "resnet18", {"augment.quarter_turns": True}, (288, 288), "stretch"),
        ([(200, 300), (200, 300), (300, 200)], "resnet18", {}, (192, 288), "stretch"),
        ([(200, 300)], "resnet18", {"train.image_size": 64}, (64, 64), "stretch"),
        ([(200, 300)], "resnet18", {"train.image_size": 64, "data.fit": "pad"}, (64, 64), "pad"),
    ],
)
def test_the_input_takes_the_images_shape_or_they_are_stretched(tmp_path, sizes, model, keys, frame, fit):
    recipe = chosen(packed(tmp_path, *sizes), model, keys, learns=False)
    assert (recipe.train.image_size, recipe.data.fit) == (frame, fit)


def test_the_recipe_of_init_follows_a_change_of_model(tiny_shards, tmp_path):
    path = dualtrain.init(tiny_shards, tmp_path / "recipe.yaml")
    names = ["resnet18", "resnet18.tv_in1k", "efficientnet_b0", "convnext_atto", "vit_tiny_patch16_224"]
    names += ["tiny_vit_5m_224", "vit_small_patch14_dinov2", "mobilenetv3_small_100"]
    trains = [resolve(dualtrain.load_recipe(path, {"model.name": name})).recipe.train for name in names]
    by_lamb, resnet, efficientnet, convnext, vit, hybrid, dino, mobilenet = (each.lr for each in trains)
    assert by_lamb > efficientnet > resnet > convnext == mobilenet > vit == hybrid > dino
    assert all(each.lr_scale["head"] > 1 and each.clip_grad and each.warmup_epochs for each in trains)


@pytest.mark.parametrize(
    "keys",
    [
        {"train.lr": 1e-3},
        {"train.layer_decay": 0.8},
        {"train.optimizer": "sgd"},
        {"model.lora": {}},
        {"model.pretrained": False},
        {"stages": [{"epochs": 1, "lr": 0.01}, {"epochs": 1}]},
    ],
)
def test_no_rate_is_chosen_beside_the_users_own_or_for_another_way_of_training(tiny_shards, keys):
    train = chosen(tiny_shards, "convnext_atto", keys).train
    assert (train.lr, train.lr_scale) == (1e-3, {})


def test_nothing_is_mirrored_or_recoloured_and_no_choice_depends_on_the_epochs(tiny_shards):
    short, long = (chosen(tiny_shards, "convnext_atto", {"train.epochs": epochs}) for epochs in (1, 50))
    assert short.augment.model_dump(exclude_defaults=True).keys() == {"crop_scale"}
    assert dualtrain.load_recipe(short, {"train.epochs": 50}) == long


def test_images_are_not_cropped_where_the_label_may_be_a_count_or_a_size(table_shards):
    assert chosen(table_shards, "resnet18", {"data.label": "soft_red"}).augment.crop_scale == (1, 1)


@pytest.mark.slow
def test_a_new_classifier_starts_near_zero_and_a_trained_one_is_kept(tiny_shards, tmp_path):
    save_file(timm.create_model("test_efficientnet").state_dict(), tmp_path / "start.safetensors")

    def classifier(run, start, lr):
        model = {"name": "test_efficientnet", "init_from": start}
        recipe = {
            "data": {"path": tiny_shards},
            "model": model,
            "train": {"epochs": 1, "batch_size": 64, "image_size": 32, "lr": lr},
        }
        return read_weights(dualtrain.train(recipe, {"run.dir": run, "run.report": False}).dir)["classifier.weight"]

    assert 0 < classifier(tmp_path / "still", tmp_path / "start.safetensors", 1e-9).abs().max() < 0.01
    trained = classifier(tmp_path / "first", tmp_path / "start.safetensors", 0.1)
    assert (
        trained.abs().max() > 0.02
        and (classifier(tmp_path / "next", tmp_path / "first", 1e-9) - trained).abs().max() < 1e-6
    )
