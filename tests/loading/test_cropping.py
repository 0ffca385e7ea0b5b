import numpy as np
import pytest

from dualtrain.loading.cropping import Cropping
from dualtrain.recipe.augment import Augment

COUNT = 2000


def drawn(fit, size=(300, 400), step=0, **augment):
    sizes = np.tile(size, (COUNT, 1))
    return Cropping((64, 64), fit, Augment(**augment)).augmented(sizes, 0, step, np.arange(COUNT))


@pytest.mark.parametrize(
    ("fit", "window"), [("pad", [-50, 0, 400, 400]), ("stretch", [0, 0, 300, 400]), ("crop", [0, 50, 300, 300])]
)
def test_without_augmentation_training_sees_the_validation_window(fit, window):
    assert Cropping((64, 64), fit, Augment()).centred(np.array([[300, 400]])).tolist() == [window]
    assert (drawn(fit) == window).all()


@pytest.mark.parametrize(("fit", "whole"), [("stretch", (300, 400)), ("crop", (300, 300))])
def test_crops_span_the_scale_and_stay_inside_the_image(fit, whole):
    starts, extents = np.hsplit(drawn(fit, crop_scale=(0.25, 0.75)), 2)
    shares, aspects = (extents / whole).prod(1), (extents / whole)[:, 0] / (extents / whole)[:, 1]
    assert np.quantile(shares, [0, 0.5, 1]) == pytest.approx([0.25, 0.5, 0.75], abs=0.02)
    assert [aspects.min(), aspects.max()] == pytest.approx([3 / 4, 4 / 3], abs=0.01)
    assert (starts >= -1e-9).all()
    assert (starts + extents <= np.array([300, 400]) + 1e-9).all()
    assert (starts + extents / 2).mean(0) == pytest.approx([150, 200], abs=3)


@pytest.mark.parametrize(
    ("flip", "shares"), [("none", [0, 0]), ("vertical", [0.5, 0]), ("horizontal", [0, 0.5]), ("both", [0.5, 0.5])]
)
def test_flips_mirror_half_of_the_images_along_their_axes(flip, shares):
    mirrored = drawn("crop", flip=flip)[:, 2:] < 0
    assert mirrored.mean(0) == pytest.approx(shares, abs=0.04)
    assert mirrored.all(1).mean() == pytest.approx(shares[0] * shares[1], abs=0.04)


def test_each_step_draws_other_crops():
    first, second = (drawn("crop", step=step, crop_scale=(0.25, 1)) for step in (0, 1))
    assert not set(first[:, 2]) & set(second[:, 2])


def test_decoding_shrinks_an_image_only_as_far_as_the_smallest_crop_allows():
    sizes = np.array([[40, 40], [255, 255], [256, 256], [512, 900], [9000, 9000]])
    assert Cropping((64, 64), "crop", Augment(crop_scale=(0.25, 1))).reductions(sizes).tolist() == [1, 1, 2, 4, 8]
