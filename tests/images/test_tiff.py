import io
from itertools import product

import numpy as np
import pytest
import tifffile
from PIL import Image

from dualtrain.images.codecs import pack_image, packed_shape
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UnreadableImage

PICTURE = np.random.default_rng(0).integers(0, 256, (18, 22, 3)) / 255
"""Shares of white. Every form below stands for it, or for its first band."""


def shown(tmp_path, stored=None, **tags):
    path = tmp_path / "a.tif"
    if stored is not None:
        tifffile.imwrite(path, stored, **tags)
    image = pack_image(path, Packing(format="png"))
    assert image.shape == packed_shape(path, Packing(format="png"))
    return np.asarray(Image.open(io.BytesIO(image.data))) / (2**image.shape.bits - 1)


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite", "rgb", "three bands"])
@pytest.mark.parametrize("depth", [1, 2, 4, 8, 12, 16, 32])
def test_every_depth_sign_meaning_plane_and_byte_order(tmp_path, depth, photometric):
    colour, top = photometric in ("rgb", "three bands"), 2 ** min(depth, 16) - 1
    signs = "ui" if depth in (8, 16, 32) else "u"
    layouts = [{}] if depth not in (8, 16, 32) else [{}, {"compression": "lzw", "predictor": True}, {"tile": (16, 16)}]
    for sign, planar, order, layout in product(signs, [False, True][: 1 + colour], "<>", layouts):
        levels = (PICTURE if colour else PICTURE[..., 0]) * (top // 2 if sign == "i" and depth < 32 else top)
        levels = levels.round()
        stored = levels.astype(f"{sign}{4 if depth == 32 else 1 + (depth > 8)}")
        if (depth, order) == (12, ">"):
            stored = stored.byteswap()  # tifffile's writer swaps them again before it packs them.
        tags = {"photometric": "minisblack" if photometric == "three bands" else photometric, "byteorder": order}
        tags |= {"planarconfig": "separate" if planar else "contig"} if colour else {}
        found = shown(tmp_path, np.moveaxis(stored, 2, 0) if planar else stored, bitspersample=depth, **tags, **layout)
        expected = 1 - levels / top if photometric == "miniswhite" else levels / top
        assert np.abs(found - expected).max() <= (1 / 255 if colour else 1e-5), (sign, planar, order, layout)


@pytest.mark.parametrize("scale", [1, 257], ids=["entries of 8 bits", "entries of 16"])
def test_a_palette(tmp_path, scale):
    entries = np.random.default_rng(1).integers(0, 256, (3, 256))
    places = (PICTURE[..., 0] * 255).round().astype(np.uint8)
    found = shown(tmp_path, places, photometric="palette", colormap=(entries * scale).astype(np.uint16))
    assert np.array_equal(found * 255, entries.T[places])


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("meaning", ["unassalpha", "assocalpha", "unspecified"])
def test_an_extra_band_is_transparency_only_if_it_says_so(tmp_path, dtype, bands, meaning):
    colours, opacity = PICTURE[..., :bands], PICTURE[::-1, :, :1]
    stored = np.dstack([colours * (opacity if meaning == "assocalpha" else 1), opacity]) * np.iinfo(dtype).max
    tags = {"photometric": "rgb" if bands == 3 else "minisblack", "extrasamples": [meaning]}
    expected = colours if meaning == "unspecified" else colours * opacity + 1 - opacity
    assert np.abs(shown(tmp_path, stored.round().astype(dtype), **tags) - expected.squeeze()).max() < 2 / 255


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        ("1", "group4"),
        ("1", "group3"),
        ("RGB", "jpeg"),
        ("YCbCr", "jpeg"),
        ("YCbCr", "raw"),
        ("LAB", "raw"),
        ("L", "packbits"),
    ],
)
def test_what_pillow_writes_shows_as_it_did(tmp_path, mode, compression):
    smooth = Image.fromarray((PICTURE[:2, :2] * 255).astype(np.uint8)).resize((64, 48), Image.Resampling.BILINEAR)
    smooth.convert(mode).save(tmp_path / "a.tif", compression=compression)
    expected = smooth.convert(mode).convert("L" if mode in "1L" else "RGB")
    assert np.abs(shown(tmp_path) - np.asarray(expected) / 255).mean() < 0.015


def test_a_preview_in_front_is_passed_over(tmp_path):
    pixels = (PICTURE * 255).round().astype(np.uint8)
    with tifffile.TiffWriter(tmp_path / "a.tif", bigtiff=True) as file:
        file.write(pixels[::4, ::4], subfiletype=1)
        file.write(pixels)
    assert np.array_equal(shown(tmp_path), PICTURE)


def test_a_sensors_raw_mosaic_is_refused_by_name(tmp_path):
    with pytest.raises(UnreadableImage, match="CFA"):
        shown(tmp_path, np.zeros((4, 4), np.uint16), photometric="cfa")
