"""Samples of many patches or views, and input handling in parts."""

from dataclasses import replace

import pytest
import torch

from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.targets import cpu_traits, named_target
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.draws import draw
from dualtrain.loading.noise import with_noise
from dualtrain.models.network import Network
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.planner import closest_phase
from tests.support.families import assert_same_pass, family_phase_model, one_pass
from tests.support.peak import allocated_peak
from tests.support.steps import real_steps

BACKEND = EagerBackend(torch.device("cpu"), cpu_traits("fp32"), "cpu", bool)


def bag(family, views, *overrides):
    single = family_phase_model(family, "train.batch_size=2", *overrides)
    return PhaseModel.examine(single.recipe, 3, replace(single.canvas, views=views))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "key"),
    [("convnext", "model.view_pool=attention"), ("convnext", "model.pool=gem"), ("resnet", "run.seed=1")],
)
def test_a_bag_in_batch_chunks_has_the_plain_gradients_and_the_predicted_bytes(family, key):
    phase_model = bag(family, 6, key)
    plan = closest_phase(phase_model, BACKEND.target(), 0)
    assert "a few images at a time" in plan.describe()
    assert_same_pass(one_pass(phase_model, BACKEND, plan.policy), one_pass(phase_model, BACKEND, None), 1e-3)
    assert plan.tensor_bytes == pytest.approx(allocated_peak(lambda: real_steps(phase_model, plan, BACKEND)), rel=0.05)


@pytest.mark.slow
def test_a_bags_memory_grows_by_little_more_than_its_pixels():
    small, large = (
        closest_phase(bag("convnext", views, "train.image_size=256"), named_target("t4", "auto"), 0)
        for views in (16, 256)
    )
    pixels = 240 * 3 * 256**2 * (2 + 2)  # Two batches of bytes, and one of 16-bit numbers.
    assert large.tensor_bytes - small.tensor_bytes < 1.1 * pixels


@pytest.mark.parametrize("size", [1, 2, 4, 7])
@pytest.mark.parametrize("views", [1, 3])
def test_input_handling_in_batch_chunks_gives_the_same_images(views, size):
    keys = "augment.rotate=30", "augment.mixup=1", "augment.cutmix=1", "augment.contrast=0.5", "train.image_size=16"
    recipe = family_phase_model("resnet", *keys).recipe
    phase_model = PhaseModel.examine(recipe, 3, Canvas(3, 20, 20, views=views))
    batch = with_noise(phase_model.blank_batch(6, BACKEND.staging))
    batch.draws[:] = torch.from_numpy(draw(recipe.augment, (16, 16), 0, 0, 6, views))
    batch.sizes[1, 1:] = 0
    whole, parts = (Network(torch.nn.Identity(), recipe, BACKEND, images_at_once=each) for each in (0, size))
    torch.testing.assert_close(parts.images(batch), whole.images(batch))
