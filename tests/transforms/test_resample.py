import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from dualtrain.loading.batch import Batch
from dualtrain.loading.cropping import Cropping
from dualtrain.recipe.augment import Augment
from dualtrain.transforms.resample import resample

BILINEAR = Image.Resampling.BILINEAR
FRAME = (24, 32)
# Shrunk and enlarged, wide and tall. Each fills a whole number of the frame's rows and columns when padded.
SIZES = [(48, 96), (72, 36), (6, 16), (24, 32)]
IMAGES = [np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8) for size in SIZES]


def resampled(images, windows, dtype=torch.float32, sparse=False):
    """All in one batch, on a canvas whose unused part holds rubbish. The result is [N, H, W, C] up to 255."""
    canvas = np.full((len(images), 1, 80, 104, images[0].shape[2]), 201, images[0].dtype)
    for slot, image in zip(canvas, images, strict=True):
        slot[0, : image.shape[0], : image.shape[1]] = image
    pixels = torch.from_numpy(canvas.view(np.int16) if canvas.dtype == np.uint16 else canvas).permute(0, 1, 4, 2, 3)
    sizes = torch.tensor([[image.shape[:2]] for image in images]).float()
    batch = Batch(pixels, sizes, torch.tensor(windows).float()[:, None], *[torch.zeros(0)] * 4, {})
    return resample(batch, FRAME, dtype, sparse).permute(0, 2, 3, 1).numpy() * 255


@pytest.mark.parametrize("flip", ["none", "horizontal", "vertical", "both"])
@pytest.mark.parametrize(
    ("fit", "pillow"),
    [
        ("pad", lambda image: ImageOps.pad(image, FRAME[::-1], BILINEAR)),
        ("crop", lambda image: ImageOps.fit(image, FRAME[::-1], BILINEAR)),
        ("stretch", lambda image: image.resize(FRAME[::-1], BILINEAR)),
    ],
)
def test_mixed_sizes_come_out_as_pillow_resizes_and_mirrors_them(fit, pillow, flip):
    cropping, mirrors_seen = Cropping(FRAME, fit, Augment(flip=flip)), set()
    for step in range(6):
        windows = cropping.augmented(np.array(SIZES), 0, step, np.arange(len(SIZES)))
        for image, window, result in zip(IMAGES, windows, resampled(IMAGES, windows), strict=True):
            expected = pillow(Image.fromarray(image))
            expected = ImageOps.flip(expected) if window[2] < 0 else expected
            expected = ImageOps.mirror(expected) if window[3] < 0 else expected
            mirrors_seen.add(tuple(window[2:] < 0))
            assert np.abs(result - np.asarray(expected)).max() <= 1.01  # Pillow rounds after each axis.
    assert len(mirrors_seen) == {"none": 1, "both": 4}.get(flip, 2)


def test_random_crops_equal_pillows_resize_of_the_same_box():
    cropping = Cropping(FRAME, "stretch", Augment(crop_scale=(0.2, 0.9)))
    windows = cropping.augmented(np.array(SIZES), 0, 0, np.arange(len(SIZES)))
    for image, (top, left, height, width), result in zip(IMAGES, windows, resampled(IMAGES, windows), strict=True):
        expected = Image.fromarray(image).resize(FRAME[::-1], BILINEAR, box=(left, top, left + width, top + height))
        assert np.abs(result - np.asarray(expected)).max() <= 1.01


def test_half_precision_products_stay_within_half_a_grey_level():
    windows = Cropping(FRAME, "pad", Augment()).centred(np.array(SIZES))
    assert np.abs(resampled(IMAGES, windows, torch.float16) - resampled(IMAGES, windows)).max() < 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_16_bit_ramp_keeps_every_level(dtype):
    ramp = np.linspace(0, 65535, 24 * 32).astype(np.uint16).reshape(24, 32, 1)
    assert np.array_equal((resampled([ramp], [[0, 0, 24, 32]], dtype)[0] * 257).round(), ramp)


@pytest.mark.parametrize("fit", ["pad", "crop", "stretch"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_skipping_the_zeros_changes_no_pixel(fit, dtype):
    random, cropping = np.random.default_rng(0), Cropping(FRAME, fit, Augment(crop_scale=(0.05, 1), flip="both"))
    sizes = np.array([(80, 104), (80, 1), (1, 104), (1, 1), *random.integers(1, (81, 105), (28, 2))])
    images = [random.integers(0, np.iinfo(dtype).max, (*size, 3), dtype) for size in sizes]
    for windows in (cropping.centred(sizes), *(cropping.augmented(sizes, 0, step, np.arange(32)) for step in range(8))):
        assert np.abs(resampled(images, windows, sparse=True) - resampled(images, windows)).max() < 1e-3


def test_16_bit_levels_survive_products_whose_factors_are_rounded_to_bf16(monkeypatch):
    image = np.random.default_rng(0).integers(30_000, 30_200, (48, 96, 1)).astype(np.uint16)
    windows = [[1.3, 2.6, 40.2, 80.7]]
    exact, product = resampled([image], windows, sparse=True), torch.matmul

    def as_a_tpu(one, other):
        return product(one.bfloat16().float(), other.bfloat16().float())

    monkeypatch.setattr(torch, "matmul", as_a_tpu)
    monkeypatch.setattr(torch.Tensor, "__matmul__", as_a_tpu)
    levels_off = np.abs(resampled([image], windows) - exact).max() * 257
    assert 0.01 < levels_off < 4, "bf16 itself has steps of 128 levels here"
