import numpy as np
import pytest
import torch
from torchvision.transforms import functional as vision

from dualtrain.loading import draws
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.loader import empty_batch
from dualtrain.recipe.augment import Augment
from dualtrain.transforms.augment import augmented

IMAGES = torch.rand(32, 3, 24, 24, generator=torch.Generator().manual_seed(0))


def apply(images=IMAGES, by_shears=False, **keys):
    batch = empty_batch(Canvas(1, 1, 1), len(images), lambda shape, dtype: torch.empty(shape, dtype=dtype))
    batch.weights.fill_(1)
    batch.draws.numpy()[:] = draws.draw(Augment(**keys), tuple(images.shape[2:]), 0, 5, len(images), 1)
    return augmented(images, batch, Augment(**keys), by_shears), batch.draws[:, 0]


def test_quarter_turns_equal_rot90():
    found, drawn = apply(quarter_turns=True)
    turns = drawn[:, draws.TURNS].int().tolist()
    assert set(turns) == {0, 1, 2, 3}
    assert torch.equal(found, torch.stack([image.rot90(k, (1, 2)) for image, k in zip(IMAGES, turns, strict=True)]))


def test_rotation_equals_torchvisions_on_an_oblong_frame():
    found, drawn = apply(IMAGES[..., :16], rotate=40)
    angles = drawn[:, draws.AFFINE][:, 3].asin().rad2deg().tolist()
    assert min(angles) < -30 and 30 < max(angles) <= 40
    for ours, image, angle in zip(found, IMAGES[..., :16], angles, strict=True):
        assert (ours - vision.rotate(image, -angle, vision.InterpolationMode.BILINEAR)).abs().max() < 1e-4


@pytest.mark.parametrize("size", [(24, 24), (17, 40), (131, 64)])
@pytest.mark.parametrize(
    "keys",
    [
        {"rotate": 15},
        {"rotate": 44, "zoom": 0.5},
        {"shear": 45},
        {"zoom": 0.9, "shift": 0.5},
        {"rotate": 180},
        {"rotate": 60, "shear": 45, "zoom": 0.3, "shift": 0.2},
    ],
    ids=str,
)
def test_shears_equal_grid_sample(keys, size):
    images = torch.rand(48, 2, *size, generator=torch.Generator().manual_seed(0))
    assert (apply(images, True, **keys)[0] - apply(images, **keys)[0]).abs().max() < 2e-4


@pytest.mark.parametrize(
    ("key", "place", "function"),
    [("brightness", 0, vision.adjust_brightness), ("saturation", 2, vision.adjust_saturation)],
)
def test_colour_changes_equal_torchvisions(key, place, function):
    found, drawn = apply(**{key: 0.5})
    for ours, image, factor in zip(found, IMAGES, drawn[:, draws.COLOUR][:, place].tolist(), strict=True):
        assert 0.5 <= factor <= 1.5 and (ours - function(image, factor)).abs().max() < 1e-3


def test_contrast_keeps_the_mean_and_hue_keeps_grey():
    dull = 0.4 + IMAGES / 5
    found, drawn = apply(dull, contrast=0.5)
    torch.testing.assert_close(found.mean((1, 2, 3)), dull.mean((1, 2, 3)))
    torch.testing.assert_close(found.std((1, 2, 3)), dull.std((1, 2, 3)) * drawn[:, draws.COLOUR][:, 1])
    found, _ = apply(dull, hue=0.5)
    torch.testing.assert_close((found.mean(1), found.std(1)), (dull.mean(1), dull.std(1)))
    assert (found - dull).abs().max() > 0.1
    assert torch.equal(apply(IMAGES[:, :1], hue=0.5, saturation=1)[0], IMAGES[:, :1])


def test_erasing_blacks_out_one_box_in_its_share_of_images():
    shares = (apply(IMAGES + 1, erase=0.5)[0] == 0).float().mean((1, 2, 3))
    assert 8 < (shares > 0).sum() < 24 and shares.max() < 0.28


@pytest.mark.parametrize("keys", [{"mixup": 1}, {"cutmix": 1}, {"mixup": 0.4, "cutmix": 1, "mix_chance": 0.5}])
def test_a_pair_swaps_exactly_the_share_that_its_labels_do(keys):
    found, drawn = apply(torch.arange(32.0).view(-1, 1, 1, 1).expand(-1, 1, 24, 24), **keys)
    share = drawn[:, draws.SHARE]
    assert 0.2 < share.max() < 0.55 and torch.equal(share[::2], share[1::2])
    torch.testing.assert_close(found.mean((1, 2, 3)), torch.arange(32) + share * torch.tensor([1, -1] * 16))
    assert np.all(found.numpy() % 1 == 0) == ("mixup" not in keys)
