import io

import numpy as np
import pytest
import tifffile

from tests.images.test_survey import RGB, tiff
from tests.support.stored import samples_of, through

NUMBERS = np.linspace(200, 3000, 24 * 32).reshape(24, 32).astype(np.uint16)
VALID = np.arange(24)[:, None] + 0 * NUMBERS >= 4


def rescale_tag(*pairs):
    item = '<Item name="{0}" sample="{2}" role="{1}">{3}</Item>'.format
    text = "".join(item("SCALE", "scale", at, a) + item("OFFSET", "offset", at, b) for at, (a, b) in enumerate(pairs))
    return 42112, "s", 0, f"<GDALMetadata>{text}</GDALMetadata>"


def with_mask(values):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(values, metadata=None)
        writer.write(VALID, subfiletype=4, photometric="mask", metadata=None)
    return file.getvalue()


def in_units(source):
    """Each sample's values, from its levels and the packing's range."""
    lows, highs = np.array(source.packing.bands.range).T
    return [each[0] / 65535 * (highs - lows) + lows for each in samples_of(source)]


@pytest.mark.parametrize(
    ("text", "dtype", "mark"),
    [
        ("-3.4e+38", "f4", -3.4e38),
        ("-3.40282e+38", "f4", np.finfo("f4").min),
        ("-1.7976931348623157e+308", "f8", np.finfo("f8").min),
        ("-9999.9", "f4", -9999.9),
        ("-9999.0", "i2", -9999),
        ("nan", "f4", np.nan),
        ("4294967295", "u4", 2**32 - 1),
        (None, "f4", 9.96921e36),
    ],
)
def test_no_data_is_no_part_of_the_range(tmp_path, text, dtype, mark):
    values = np.where(VALID, NUMBERS.astype(dtype), np.array(mark, dtype))
    source = through("folder", {"a.tif": tiff(values, extratags=[(42113, "s", 0, text)] * bool(text))}, tmp_path)
    assert source.packing.bands.range == ((NUMBERS[VALID].min(), 3000),)
    assert np.abs(in_units(source)[0][..., 0] - NUMBERS)[VALID].max() < 0.1


@pytest.mark.parametrize("container", ["folder", "tfrecord"])
def test_each_files_scale_and_offset_apply_to_each_band(tmp_path, container):
    both, tags = np.dstack([NUMBERS, NUMBERS]), {"photometric": "minisblack", "planarconfig": "contig"}
    files = {
        "a.tif": tiff(both, extratags=[rescale_tag((1e-4, 0), (2, 0))], **tags),
        "b.tif": tiff(both + np.uint16(1000), extratags=[rescale_tag((1e-4, -0.1), (2, -2000))], **tags),
        "c.tif": tiff((both * [1e-4, 2]).astype("f4"), **tags),
    }
    for found in in_units(through(container, files, tmp_path)):
        assert np.allclose(found, both * [1e-4, 2], rtol=1e-3)


def test_one_scale_for_all_files_keeps_the_stored_numbers(tmp_path):
    source = through("folder", {"a.tif": tiff(NUMBERS, extratags=[rescale_tag((2.75e-5, -0.2))])}, tmp_path)
    assert np.array_equal(samples_of(source)[0].squeeze(), NUMBERS)
    assert np.allclose(in_units(source)[0][..., 0], NUMBERS * 2.75e-5 - 0.2)


JUNK = np.where(VALID, NUMBERS, 60000).astype(np.uint16)
SIDECAR = b'<PAMDataset><PAMRasterBand band="1"><NoDataValue>6.0E+04</NoDataValue></PAMRasterBand></PAMDataset>'
MASKED = {
    "no data": {"a.tif": tiff(JUNK, extratags=[(42113, "s", 0, "60000")])},
    "internal": {"a.tif": with_mask(JUNK)},
    "msk": {"a.tif": tiff(JUNK), "a.tif.msk": tiff(VALID * np.uint8(255))},
    "aux": {"a.tif": tiff(JUNK), "a.tif.aux.xml": SIDECAR},
}


@pytest.mark.parametrize("container", ["folder", "zip"])
@pytest.mark.parametrize("kind", MASKED)
def test_masked_pixels_become_the_lowest_level(tmp_path, kind, container):
    assert np.array_equal(samples_of(through(container, MASKED[kind], tmp_path))[0].squeeze(), NUMBERS * VALID)


def test_a_masked_orthophoto_stays_a_picture(tmp_path):
    source = through("folder", {"a.tif": with_mask(RGB)}, tmp_path)
    assert source.packing.bands is None and np.array_equal(
        samples_of(source)[0][0], np.where(VALID[..., None], RGB, 255)
    )


@pytest.mark.parametrize("opaque", [255, 65535])
@pytest.mark.parametrize("bands", [1, 3])
def test_an_alpha_band_of_16_bits_is_a_mask_whichever_value_it_ends_at(tmp_path, bands, opaque):
    values = np.dstack([NUMBERS] * bands + [VALID * np.uint16(opaque)])
    files = {"a.tif": tiff(values, photometric="rgb" if bands == 3 else "minisblack", extrasamples=["unassalpha"])}
    found = samples_of(through("folder", files, tmp_path))[0][0]
    assert np.array_equal(found[VALID], values[VALID][:, :bands]) and np.ptp(found[~VALID]) == 0
