import numpy as np
import pytest
import torch
from scipy import ndimage, stats
from torchvision.transforms import functional as vision

from dualtrain.loading import draws, policies
from dualtrain.recipe.augment import Augment
from dualtrain.transforms import photometric
from tests.support.tasks import EFFECTS
from tests.transforms.test_augment import IMAGES, apply

LEVELS = (IMAGES * 255).to(torch.uint8)


def each(value, count=32):
    return torch.full((count, 1, 1, 1), float(value))


@pytest.mark.parametrize("key", ["gamma", "blur", "sharpen", "noise", "elastic"])
def test_each_changes_its_share_of_the_images_and_leaves_the_others(key):
    changes = (apply(**{key: 0.5})[0] - IMAGES).abs().amax((1, 2, 3))
    assert 8 < (changes > 1e-3).sum() < 24 and ((changes > 1e-3) | (changes < 1e-6)).all()


@pytest.mark.parametrize("size", [(24, 24), (17, 70)])
@pytest.mark.parametrize(
    "keys", [EFFECTS, {"policy": "rand", "policy_ops": 14, "policy_magnitude": 30, "rotate": 20, "shear": 20}], ids=len
)
def test_the_way_for_a_tpu_gives_the_same(keys, size):
    images = torch.rand(48, 3, *size, generator=torch.Generator().manual_seed(0))
    gaps = (apply(images, True, **keys)[0] - apply(images, **keys)[0]).abs()
    assert gaps.mean() < 1e-5 and gaps.max() < 0.05  # Solarising is 255 times as steep at its edge.


def test_blur_equals_scipys_and_sharpening_adds_what_a_blur_takes():
    found, drawn = apply(blur=1, blur_sigma=3)
    for ours, image, sigma in zip(found, IMAGES.numpy(), drawn[:, draws.BLUR].tolist(), strict=True):
        expected = ndimage.gaussian_filter(image, sigma, mode="nearest", radius=8, axes=(1, 2))
        assert 0.75 <= sigma <= 3 and np.abs(ours.numpy() - expected).max() < 1e-5
    stripes = (0.4 + IMAGES[:, :, :1] / 5).expand(-1, -1, 24, -1)
    found, drawn = apply(stripes, sharpen=1)
    detail = stripes.numpy() - ndimage.gaussian_filter1d(stripes.numpy(), 1, mode="nearest", radius=3)
    torch.testing.assert_close(found, stripes + drawn[:, draws.SHARPEN, None, None, None] * torch.from_numpy(detail))


def test_gamma_equals_torchvisions():
    found, drawn = apply(LEVELS / 255, gamma=1, gamma_limit=2)
    for ours, image, power in zip(found, LEVELS / 255, drawn[:, draws.GAMMA].tolist(), strict=True):
        assert 0.5 <= power <= 2 and (ours - vision.adjust_gamma(image, power)).abs().max() < 1e-6


def test_noise_is_normal_and_no_pixel_tells_of_another():
    noise = photometric.noisy(torch.zeros(2, 3, 128, 128), each(1, 2), torch.tensor([5.0, 6.0]).view(2, 1, 1, 1))
    assert stats.kstest(noise.ravel(), "norm").statistic < 0.006
    assert max(abs((noise * noise.roll(1, axis)).mean()) for axis in range(4)) < 0.015
    assert torch.fft.fft2(noise).abs().square().max() / 128**2 < 16, "no stripes"


def test_a_distortion_is_smooth_within_its_limit_and_keeps_the_edges():
    places = torch.stack(torch.meshgrid(torch.arange(100.0), torch.arange(200.0), indexing="ij")).expand(8, -1, -1, -1)
    moves = apply(places, elastic=1, elastic_shift=0.03)[0] - places
    assert (moves.abs().amax((2, 3)) / torch.tensor([3, 6]) - 0.98).abs().max() < 0.08
    assert moves.diff(dim=2).abs().max() < 0.8 and moves[:, :, [0, -1]].abs().max() < 1e-3


@pytest.mark.parametrize("lazy", [False, True])
def test_the_policies_changes_of_level_equal_torchvisions(lazy):
    images, dull = LEVELS / 255, (LEVELS.float().sqrt() * 10 + 20).to(torch.uint8)
    assert (photometric.posterized(images, each(8)) * 255 - vision.posterize(LEVELS, 5)).abs().max() < 1e-2
    assert (photometric.solarized(images, each(100)) * 255 - vision.solarize(LEVELS, 100)).abs().max() < 1e-2
    torch.testing.assert_close(
        photometric.spread_levels(dull / 255, each(1), each(0), lazy), vision.autocontrast(dull / 255)
    )
    large = dull.view(2, 3, 96, 96)
    equalized = photometric.spread_levels(large / 255, each(0, 2), each(1, 2), lazy)
    assert (equalized - vision.equalize(large) / 255).abs().mean() < 0.03
    assert torch.equal(photometric.spread_levels(images * 0 + 0.5, each(1), each(1), lazy), images * 0 + 0.5)


@pytest.mark.parametrize(("keys", "count"), [({"policy": "trivial"}, 1), ({"policy": "rand", "policy_ops": 3}, 3)])
def test_a_policy_draws_its_number_of_operations_evenly(keys, count):
    random = np.random.default_rng(0).random((7000, policies.RANDOM_NUMBERS))
    drawn = np.array(list(policies.strengths(Augment(**keys, policy_chance=0.5), random).values())) != 0
    assert set(drawn.sum(0)) == {0, count} and np.allclose(drawn.mean(1), count / 28, rtol=0.2)


def test_a_policy_that_draws_nothing_changes_nothing():
    assert (apply(policy="rand", policy_chance=0)[0] - IMAGES).abs().max() < 1e-5


def test_several_boxes_are_erased():
    erased = apply(torch.ones(32, 1, 96, 96), erase=1, erase_boxes=4)[0][:, 0].numpy() == 0
    assert max(ndimage.label(image)[1] for image in erased) == 4 and erased.mean((1, 2)).max() < 0.28
