"""A seeded property test: without options, what is stored is what the format's own library reads from the file."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageSequence

from tests.support.stored import CONTAINERS, samples_of, through

pydicom = pytest.importorskip("pydicom")
HEIGHT, WIDTH, DRAWS = 40, 36, 90


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def geotiff(values, random):
    planar = random.random() < 0.5 and values.shape[3] > 1
    pages = np.moveaxis(values, 3, 1) if planar else values
    options = {"planarconfig": "separate" if planar else "contig"} if values.shape[3] > 1 else {}
    options |= {"photometric": "rgb" if values.shape[3] in (3, 4) and random.random() < 0.5 else "minisblack"}
    options |= {"byteorder": random.choice(["<", ">"]), "compression": random.choice([None, "lzw", "zlib"])}
    axes = "TSYX" if planar else "TYXS"
    return written(lambda file: tifffile.imwrite(file, pages, metadata={"axes": axes}, **options))


def read_tiff(data):
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        series = tiff.series[0]
        values = tifffile.transpose_axes(series.asarray().squeeze(), series.get_axes(True), "TZYXCS")
    return values.reshape(-1, HEIGHT, WIDTH, values.shape[4] * values.shape[5])


def hyperstack(kind):
    def write(values, _):
        planes, tags = np.moveaxis(values, 3, 1), {kind: True, "metadata": {"axes": "ZCYX"}}
        return written(lambda file: tifffile.imwrite(file, planes, photometric="minisblack", **tags))

    return write


def dicom(values, _):
    dataset, grey = pydicom.Dataset(), values.shape[3] == 1
    dataset.SOPClassUID, dataset.Modality = pydicom.uid.CTImageStorage, "CT" if grey else "US"
    values = values[..., 0] if grey else values
    dataset.set_pixel_data(
        values[0] if len(values) == 1 else values, "MONOCHROME2" if grey else "RGB", 8 * values.itemsize
    )
    return written(lambda file: dataset.save_as(file, enforce_file_format=True))


def by_pillow(kind, **options):
    def write(values, _):
        first, *rest = (Image.fromarray(frame.squeeze()) for frame in values)
        return written(lambda file: first.save(file, kind, save_all=bool(rest), append_images=rest, **options))

    return write


def read_by_pillow(data):
    image = Image.open(io.BytesIO(data))
    as_rgb = image.format == "GIF" or getattr(image, "n_frames", 1) > 1
    return np.stack([np.asarray(each.convert("RGB") if as_rgb else each) for each in ImageSequence.Iterator(image)])


def ppm(values, _):
    start = f"P{5 if values.shape[3] == 1 else 6} {WIDTH} {HEIGHT} {np.iinfo(values.dtype).max}\n"
    return start.encode() + values.astype(values.dtype.newbyteorder(">")).tobytes()


def read_ppm(data):
    _, _, _, top, body = data.split(None, 3)[:3] + data.split(None, 3)[3].split(b"\n", 1)
    return np.frombuffer(body, "u1" if top == b"255" else ">u2")


EVERY_DEPTH = ("u1", "u2", "i2", "f4")
FORMATS = {
    # The extension, the writer and the reader, and the numbers of bands and frames and the depths that it can hold.
    "tiff": ("tif", geotiff, read_tiff, (1, 2, 3, 4, 6, 13), (1, 3), EVERY_DEPTH),
    "imagej": ("tif", hyperstack("imagej"), read_tiff, (1, 2, 3, 5), (1, 4), ("u1", "u2", "f4")),
    "ome": ("tif", hyperstack("ome"), read_tiff, (1, 2, 3, 5), (1, 4), EVERY_DEPTH),
    "dicom": ("dcm", dicom, lambda data: pydicom.dcmread(io.BytesIO(data)).pixel_array, (1, 3), (1, 3), ("u1", "u2")),
    "png": (
        "png",
        lambda values, _: imagecodecs.png_encode(values[0]),
        imagecodecs.png_decode,
        (1, 2, 3, 4),
        (1,),
        ("u1", "u2"),
    ),
    "jpeg 2000": (
        "jp2",
        lambda values, _: imagecodecs.jpeg2k_encode(values[0], reversible=True, planar=False),
        imagecodecs.jpeg2k_decode,
        (1, 3, 4, 6),
        (1,),
        ("u1", "u2"),
    ),
    "apng": ("png", by_pillow("PNG"), read_by_pillow, (3,), (3,), ("u1",)),
    "gif": ("gif", by_pillow("GIF"), read_by_pillow, (3,), (1, 3), ("u1",)),
    "webp": ("webp", by_pillow("WEBP", lossless=True), read_by_pillow, (3,), (1, 3), ("u1",)),
    "bmp": ("bmp", by_pillow("BMP"), read_by_pillow, (1, 3), (1,), ("u1",)),
    "jpeg": ("jpg", by_pillow("JPEG", comment="mine"), imagecodecs.jpeg8_decode, (1, 3), (1,), ("u1",)),
    "ppm": ("ppm", ppm, read_ppm, (1, 3), (1,), ("u1", "u2")),
    "npy": (
        "npy",
        lambda values, _: written(lambda file: np.save(file, values)),
        lambda data: np.load(io.BytesIO(data)),
        (1, 3, 7),
        (1, 3),
        EVERY_DEPTH,
    ),
}


@pytest.mark.parametrize("seed", range(DRAWS))
def test_what_is_stored_is_what_the_formats_library_reads(seed, tmp_path):
    random, name = np.random.default_rng(seed), [*FORMATS, "tiff", "tiff"][seed % (len(FORMATS) + 2)]
    extension, write, read, *choices = FORMATS[name]
    bands, frames, depth, container = (each[random.integers(len(each))] for each in (*choices, CONTAINERS))
    low, high = {"u1": (0, 256), "u2": (0, 4096), "i2": (-1000, 3000), "f4": (-1.5, 2.5)}[depth]
    shape = frames, HEIGHT, WIDTH, bands
    files = {f"{at}.{extension}": write(random.uniform(low, high, shape).astype(depth), random) for at in range(2)}
    expected = np.stack([read(data).reshape(shape) for data in files.values()])

    source = through(container, files, tmp_path)
    found, drawn = np.stack(samples_of(source)), (name, bands, frames, depth, container)

    assert found.shape == expected.shape, drawn
    if source.packing.bands and source.packing.bands.range:  # One linear map for all files, to 16 bits.
        lows, highs = np.array(source.packing.bands.range).T
        step = (highs - lows) / 65535
        assert (np.abs(found * step + lows - expected) <= 0.51 * step).all() and (step <= 1).all(), drawn
    else:
        assert np.array_equal(found, expected), drawn
