import os

import numpy as np
import psutil
import pytest
import torch

import dualtrain
from tests.support.layouts import ROOT
from tests.support.results import largest_difference, read_weights
from tests.support.tiny import pack_tiny, tiny_pixels, tiny_recipe

EXAMPLES = ROOT / "examples/plugins"


def images(recipe, transforms, overrides=(), **options):
    keys = {"augment.transforms": transforms, **dict(overrides)}
    return torch.cat([each for each, _ in dualtrain.batches(recipe, keys, mean=0, std=1, **options)])


def test_it_gets_the_stored_pixels_and_its_arguments_in_training_alone(recipe, tmp_path):
    @dualtrain.register("transform")
    def lifted(image, rng, by):
        assert (image.shape, image.dtype, type(rng)) == ((16, 16, 3), np.uint8, np.random.Generator)
        return image // 2 + by

    named = {"name": "lifted", "args": {"by": 7}}
    torch.testing.assert_close(images(recipe, named) * 255, (images(recipe, []) * 255).round() // 2 + 7)
    assert torch.equal(images(recipe, named, split="validation"), images(recipe, [], split="validation"))
    assert not [each for each in psutil.Process().children() if each.cmdline() == psutil.Process().cmdline()]


def test_every_generator_follows_from_seed_step_and_position(recipe):
    @dualtrain.register("transform")
    def drawn(image, rng):
        return image * 0 + np.uint8([rng.integers(256), np.random.randint(256), torch.randint(256, ()).item()])

    whole = images(recipe, "drawn", {"hardware.workers": 3})
    assert len(whole[:, :, 0, 0].unique(dim=0)) == len(whole) == 128
    assert torch.equal(images(recipe, "drawn", {"hardware.workers": 1}, step=3), whole[48:])
    assert torch.equal(images(recipe, "drawn", rank=1, replicas=2), whole.unflatten(0, (8, 2, 8))[:, 1].flatten(0, 1))
    assert not torch.equal(images(recipe, "drawn", {"run.seed": 1}), whole)


def test_it_may_turn_crop_or_enlarge_an_image(tmp_path):
    shards = pack_tiny(tmp_path, 16, 4, pixels=lambda index: tiny_pixels(index)[:8])
    recipe = tiny_recipe(shards, tmp_path / "run", {"data.fit": "pad"})
    dualtrain.register("transform", "turned")(lambda image, _: np.rot90(image))
    dualtrain.register("transform", "corner")(lambda image, _: image[:1, :1])
    dualtrain.register("transform", "large")(lambda image, _: image.repeat(5, 0).repeat(5, 1))
    plain = images(recipe, [])
    torch.testing.assert_close(images(recipe, "turned"), plain.rot90(1, (2, 3)))
    torch.testing.assert_close(images(recipe, "corner"), plain[:, :, 4:5, :1].expand_as(plain))
    assert (images(recipe, "large") - plain).abs().mean() < 0.02


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (
            lambda image, _: image / 255,
            dualtrain.UserError,
            r"must return uint8 \[height, width, 3\], and returns float64",
        ),
        (lambda image, _: {"image": image}, dualtrain.UserError, "returns a dict"),
        (lambda image, _: image.transpose(2, 0, 1), dualtrain.UserError, r"uint8 \[3, 16, 16\]"),
        (
            lambda image, _: 1 / 0,
            dualtrain.UserError,
            r"test_transform_workers.py, line \d+.*ZeroDivision.*image was 00",
        ),
        (lambda image, _: os._exit(1), dualtrain.RunError, "has died"),
        (lambda image: image, dualtrain.UserError, "too many positional"),
    ],
)
def test_a_mistake_is_named(recipe, function, error, message):
    dualtrain.register("transform", "mine")(function)
    with pytest.raises(error, match=message):
        images(recipe, "mine")


def test_one_with_a_generator_of_its_own_gets_a_warning(recipe, capsys):
    own = np.random.default_rng()
    dualtrain.register("transform", "mine")(lambda image, _: own.permutation(image))
    images(recipe, "mine")
    assert capsys.readouterr().err.count("mine gave two results for one image") == 1


@pytest.mark.parametrize(("library", "name"), [("albumentations", "pipeline"), ("torchvision", "perspective")])
def test_the_examples_train_alike_on_any_workers(library, name, recipe, tmp_path, capsys):
    pytest.importorskip(library)
    runs = [
        dualtrain.train(
            recipe,
            {"augment.transforms": names, "hardware.workers": workers, "run.dir": tmp_path / str(workers)},
            plugins=EXAMPLES / f"{library}_transform.py",
        )
        for names, workers in ((name, 1), (name, 3), ([], 2))
    ]
    one, three, plain = (read_weights(run.dir) for run in runs)
    assert largest_difference(one, three) == 0 < largest_difference(one, plain)
    assert "two results" not in capsys.readouterr().err
