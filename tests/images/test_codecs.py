import io
import json
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps

from dualtrain.images.codecs import pack_image, packed_shape
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import Shape, UnreadableImage

# How a camera stores an upright picture under each EXIF orientation, from the standard's definitions.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, 1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def gradient(height=48, width=80):
    y, x = np.mgrid[:height, :width]
    return np.stack([255 * y / height, 255 * x / width, 128 + 0 * x], axis=-1).astype(np.uint8)


def noise(height=64, width=96):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)


def save(path, image, **options):
    (Image.fromarray(np.ascontiguousarray(image)) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def packed_pixels(path, packing):
    """Also holds the header's shape, the reported shape and the stored pixels to each other."""
    packed = pack_image(path, packing)
    stored = Image.open(io.BytesIO(packed.data))
    assert stored.format == {"jpg": "JPEG", "png": "PNG"}[packed.extension]
    channels, bits = {"L": (1, 8), "RGB": (3, 8), "I;16": (1, 16)}[stored.mode]
    assert packed.shape == packed_shape(path, packing) == Shape(stored.height, stored.width, channels, bits)
    return np.asarray(stored).astype(int)


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def raw_png(width, height, depth, colour_type, rows):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("rgb.jpg", noise()),
        ("grey.jpg", noise()[..., 0]),
        ("rgb.png", noise()),
        ("grey.png", noise()[..., 0]),
        ("deep.png", noise()[..., 0].astype(np.uint16) * 200),
    ],
)
@pytest.mark.parametrize("size", [None, (64, 96), (500, 500)])
def test_an_image_that_needs_no_change_keeps_its_bytes(tmp_path, name, pixels, size):
    path = save(tmp_path / name, pixels)
    assert pack_image(path, Packing(size)).data == path.read_bytes()
    assert packed_pixels(path, Packing(size)).shape == pixels.shape


def test_content_decides_the_format_not_the_name(tmp_path):
    path = save(tmp_path / "really_png.jpg", noise(), format="PNG")
    assert pack_image(path, Packing()).extension == "png"


@pytest.mark.parametrize(
    ("name", "packing", "extension"),
    [
        ("a.png", Packing((32, 32)), "jpg"),
        ("a.bmp", Packing(), "jpg"),
        ("a.png", Packing(format="jpeg"), "jpg"),
        ("a.jpg", Packing(format="png"), "png"),
    ],
)
def test_changed_images_become_jpeg_unless_a_format_is_forced(tmp_path, name, packing, extension):
    path = save(tmp_path / name, gradient())
    assert pack_image(path, packing).extension == extension
    packed_pixels(path, packing)


@pytest.mark.parametrize(
    ("source", "box", "fitted"),
    [
        ((300, 400), (100, 100), (75, 100)),
        ((400, 300), (100, 100), (100, 75)),
        ((300, 400), (60, 200), (60, 80)),
        ((2, 900), (30, 30), (1, 30)),
        ((803, 1001), (100, 100), (80, 100)),
    ],
)
@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_resizing_fits_the_box_and_matches_a_full_decode(tmp_path, name, source, box, fitted):
    path = save(tmp_path / name, gradient(*source))
    pixels = packed_pixels(path, Packing(box, "png"))
    reference = np.asarray(Image.open(path).resize(fitted[::-1], Image.Resampling.BICUBIC))
    assert pixels.shape[:2] == fitted
    assert np.abs(pixels - reference).mean() < 1.5


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "webp"])
def test_every_orientation_comes_out_upright(tmp_path, extension, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / f"a.{extension}", STORED[orientation](gradient()), exif=exif)
    assert np.abs(packed_pixels(path, Packing()) - gradient()).mean() < 4
    assert np.abs(packed_pixels(path, Packing((24, 100))) - gradient(24, 40)).mean() < 4
    stored = Image.open(io.BytesIO(pack_image(path, Packing()).data))
    assert np.array_equal(ImageOps.exif_transpose(stored), stored)


@pytest.mark.parametrize(
    ("name", "mode", "as_mode"),
    [
        ("a.png", "P", "RGB"),
        ("a.bmp", "P", "RGB"),
        ("a.gif", "P", "RGB"),
        ("a.jpg", "CMYK", "RGB"),
        ("a.tif", "CMYK", "RGB"),
        ("a.png", "1", "L"),
        ("a.tif", "1", "L"),
        ("a.bmp", "L", "L"),
        ("a.png", "LA", "L"),
        ("a.tif", "RGBA", "RGB"),
    ],
)
def test_other_modes_become_grey_or_rgb(tmp_path, name, mode, as_mode):
    image = Image.fromarray(gradient()).convert(mode)
    path = save(tmp_path / name, image)
    assert np.abs(packed_pixels(path, Packing(format="png")) - np.asarray(image.convert(as_mode))).mean() < 2
    assert packed_pixels(path, Packing((20, 20))).ndim == (2 if as_mode == "L" else 3)


def test_transparent_pixels_become_white(tmp_path):
    rgba = np.array([[[200, 0, 0, 255], [0, 0, 200, 0], [0, 0, 0, 51]]], np.uint8)
    pixels = packed_pixels(save(tmp_path / "a.png", rgba), Packing(format="png"))
    assert pixels.tolist() == [[[200, 0, 0], [255, 255, 255], [204, 204, 204]]]


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2"), ("a.tif", "<i4")])
def test_a_16_bit_ramp_stays_a_ramp(tmp_path, name, dtype):
    path = save(tmp_path / name, np.tile(np.linspace(0, 65535, 256), (32, 1)).astype(dtype))
    assert packed_pixels(path, Packing())[0].tolist() == list(range(0, 65536, 257))
    halved = packed_pixels(path, Packing((128, 128)))[0]
    assert np.abs(halved - (np.arange(128) * 514 + 128.5))[2:-2].max() <= 1
    assert np.abs(packed_pixels(path, Packing(format="jpeg"))[0] - np.arange(256)).max() <= 2


def test_16_bit_colour_is_stored_with_the_8_bits_that_are_reported(tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(raw_png(1, 1, 16, 2, b"\0" + struct.pack(">3H", 0, 32896, 65535)))
    assert packed_pixels(path, Packing(format="png")).tolist() == [[[0, 128, 255]]]


@pytest.mark.parametrize(
    ("pixels", "reason"), [(np.ones((4, 4), np.float32), "floating"), (np.full((4, 4), -5, np.int32), "-5")]
)
def test_values_that_16_bits_cannot_hold_are_refused(tmp_path, pixels, reason):
    with pytest.raises(UnreadableImage, match=reason):
        pack_image(save(tmp_path / "a.tif", pixels), Packing())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "webp", "bmp"])
@pytest.mark.parametrize("size", [None, (16, 16)])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.95])
def test_a_truncated_file_is_unreadable(tmp_path, extension, size, share):
    path = save(tmp_path / f"a.{extension}", noise())
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(UnreadableImage):
        pack_image(path, Packing(size))


def test_a_lossless_jpeg_is_neither_decoded_at_a_reduced_scale_nor_made_lossy(tmp_path):
    pixels, path = noise()[..., 0].copy(), tmp_path / "a.jpg"
    path.write_bytes(imagecodecs.jpeg8_encode(pixels, lossless=True))
    assert pack_image(path, Packing()).extension == "png" and np.array_equal(packed_pixels(path, Packing()), pixels)
    assert np.array_equal(packed_pixels(path, Packing((16, 24))), Image.fromarray(pixels).resize((24, 16)))


def test_a_cut_jpeg_with_an_end_marker_is_unreadable(tmp_path):
    path = save(tmp_path / "a.jpg", noise())
    path.write_bytes(path.read_bytes()[:2000] + b"\xff\xd9")
    with pytest.raises(UnreadableImage, match="cut short"):
        pack_image(path, Packing())


@pytest.mark.parametrize(("position", "kept"), [(-2, True), (20, False)])
def test_a_jpeg_with_stray_bytes_is_stored_so_that_training_decodes_it(tmp_path, position, kept):
    path = save(tmp_path / "a.jpg", gradient())
    whole = path.read_bytes()
    path.write_bytes(whole[:position] + bytes(20) + whole[position:])
    data = pack_image(path, Packing()).data
    assert (data == path.read_bytes()) == kept
    assert np.abs(simplejpeg.decode_jpeg(data, strict=False).astype(int) - gradient()).mean() < 4
    assert packed_pixels(path, Packing((24, 40))).shape == (24, 40, 3)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 100_000])
def test_an_image_above_the_pixel_limit_is_refused_from_its_header(tmp_path, side):
    path = tmp_path / "a.png"
    path.write_bytes(raw_png(side, side, 8, 0, b""))
    with pytest.raises(UnreadableImage, match="250 megapixels"):
        pack_image(path, Packing((64, 64)))


@pytest.mark.filterwarnings("error")
def test_200_megapixels_are_within_the_limit(tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(raw_png(20_000, 10_000, 8, 0, b""))
    assert packed_shape(path, Packing((64, 64))) == Shape(32, 64, 1, 8)


def test_higher_quality_takes_more_bytes(tmp_path):
    path = save(tmp_path / "a.bmp", noise())
    assert len(pack_image(path, Packing(quality=50)).data) < len(pack_image(path, Packing(quality=95)).data)


@pytest.mark.parametrize("packing", [Packing(), Packing((768, 512), "png", 70)])
def test_a_packing_survives_json(packing):
    assert Packing.from_json(json.loads(json.dumps(packing.to_json()))) == packing


@pytest.mark.parametrize("name", ["a.ppm", "a.pgm", "a.avif", "a.jp2"])
def test_rarer_formats(tmp_path, name):
    if name == "a.avif" and ".avif" not in Image.registered_extensions():
        pytest.skip("needs Pillow 11.3")
    pixels = gradient()[..., 0] if name == "a.pgm" else gradient()
    assert np.abs(packed_pixels(save(tmp_path / name, pixels), Packing(format="png")) - pixels).mean() < 2


def test_a_pgm_spans_its_stated_range(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 3 1 1023\n" + struct.pack(">3H", 0, 341, 1023))
    assert packed_pixels(tmp_path / "a.pgm", Packing()).tolist() == [[0, 21845, 65535]]


def test_a_large_colour_profile_is_dropped_and_no_pixel_changes(tmp_path):
    path = save(tmp_path / "a.png", noise(), icc_profile=bytes(3_000_000))
    assert np.array_equal(packed_pixels(path, Packing()), noise())
    assert b"iCCP" not in pack_image(path, Packing()).data
