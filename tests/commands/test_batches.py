from itertools import islice

import pytest
import torch

import dualtrain
from dualtrain.models.network import Network
from tests.support.reference import read_image
from tests.support.tiny import CLASSES, SIDE, tiny_recipe

AUGMENTED = ["augment.rotate=20", "augment.brightness=0.3", "augment.crop_scale=[0.5,1]", "augment.flip=both"]
STAGES = ["stages=[{epochs: 1, image_size: 16}, {epochs: 1, batch_size: 8}]"]


def test_they_are_the_images_that_train_sees(recipe, monkeypatch):
    seen, outputs = [], Network.outputs

    def watching(network, images, *others):
        if network.training and type(images) is torch.Tensor:
            seen.append(images)
        return outputs(network, images, *others)

    monkeypatch.setattr(Network, "outputs", watching)
    dualtrain.train(recipe, [*AUGMENTED, "hardware.micro_batch=16"])
    given = dualtrain.batches(recipe, AUGMENTED)
    assert (len(given), given.steps_per_epoch, given.classes) == (8, 4, sorted(CLASSES))
    torch.testing.assert_close([images for images, _ in given], seen[1:])  # The first is the rehearsal's.


def test_a_step_number_resumes_them_through_stages_and_ranks_share_them(recipe):
    whole = list(dualtrain.batches(recipe, AUGMENTED + STAGES))
    assert [images.shape for images, _ in whole] == [(16, 3, 16, 16)] * 4 + [(8, 3, SIDE, SIDE)] * 8
    for step in (3, 4, 12):
        rest = dualtrain.batches(recipe, AUGMENTED + STAGES, step=step)
        assert len(rest) == 12 - step
        torch.testing.assert_close(list(rest), whole[step:])
    ranks = [dualtrain.batches(recipe, AUGMENTED + STAGES, rank=rank, replicas=2) for rank in range(2)]
    torch.testing.assert_close(
        [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in zip(*ranks, strict=True)], whole
    )


def test_validation_gives_each_image_once_with_its_label_and_the_given_scale(recipe, tiny_shards):
    given = dualtrain.batches(recipe, [*AUGMENTED, "train.batch_size=12"], split="validation", mean=0, std=[1, 1, 2])
    images, targets = map(torch.cat, zip(*given, strict=True))
    files = torch.stack([read_image(tiny_shards.parent / f"images/{index:04d}.png") for index in range(64, 80)])
    assert len(given) == 2
    torch.testing.assert_close(images, files.float() / torch.tensor([1, 1, 2]).view(3, 1, 1))
    assert [given.classes[target] for target in targets] == [CLASSES[index % 3] for index in range(64, 80)]


@dualtrain.register("model")
def net_with_its_own_scale(num_classes, **_):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * SIDE * SIDE, num_classes))
    model.pretrained_cfg = {"mean": (0.1, 0.2, 0.3), "std": (1, 2, 4)}
    return model


def test_a_plugin_models_own_mean_and_std_apply(recipe):
    plain, _ = next(iter(dualtrain.batches(recipe, split="validation", mean=0, std=1)))
    scaled, _ = next(iter(dualtrain.batches(recipe, {"model.name": "net_with_its_own_scale"}, split="validation")))
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [1, 2, 4]]).view(2, 3, 1, 1)
    torch.testing.assert_close(scaled, (plain - mean) / std)


def test_model_mean_and_std_apply_to_shards_too(tiny_shards):
    keys = {"train.image_size": 16, "train.batch_size": 8}
    plain, _ = next(iter(dualtrain.batches(tiny_shards, keys, mean=0, std=1)))
    scaled, _ = next(iter(dualtrain.batches(tiny_shards, keys | {"model.mean": [0.25] * 3, "model.std": [2] * 3})))
    torch.testing.assert_close(scaled, (plain - 0.25) / 2)


def test_shards_stand_for_a_recipe(tiny_shards):
    given = dualtrain.batches(tiny_shards, {"train.image_size": 16, "train.batch_size": 8, "train.epochs": 1})
    assert [tuple(images.shape) for images, _ in given] == [(8, 3, 16, 16)] * 10


@pytest.mark.parametrize(
    ("keys", "holds"),
    [
        (["data.label=amount", "task.kind=regression"], lambda y: set(y.flatten().tolist()) == {100, 150, 200}),
        (["data.label=is_red", "task.kind=binary"], lambda y: y.dtype == torch.int64 and set(y.tolist()) == {0, 1}),
        (["data.label=[is_red,is_warm]", "task.kind=multilabel"], lambda y: (y[:, 0] <= y[:, 1]).all() and y.any()),
        (["data.label=[soft_blue,soft_green,soft_red]"], lambda y: y.sum(1).allclose(torch.ones(16)) and y.max() < 1),
        (["augment.mixup=1"], lambda y: y.sum(1).allclose(torch.ones(16)) and y.max(1).values.min() < 1),
    ],
)
def test_targets_suit_torchs_losses(table_shards, tmp_path, keys, holds):
    [(_, targets)] = islice(dualtrain.batches(tiny_recipe(table_shards, tmp_path, keys)), 1)
    assert len(targets) == 16 and holds(targets)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"step": 9}, "has 8 steps"),
        ({"split": "val"}, '"validation"'),
        ({"rank": 0, "replicas": 3}, "shared equally"),
        ({"rank": 1}, "both"),
        ({"std": [1, 2]}, "one number or three"),
    ],
)
def test_a_mistake_is_named(recipe, options, words):
    with pytest.raises(dualtrain.UserError, match=words):
        dualtrain.batches(recipe, **options)
