import json

import imagecodecs
import numpy as np
import pytest
import tifffile
import webdataset
from PIL import Image

import dualtrain
from dualtrain.images.orientation import upright, upright_array
from tests.support.tables import write_table

VALUES = np.random.default_rng(0).integers(0, 4096, (40, 36, 6), dtype=np.uint16)
BYTES = (VALUES >> 4).astype(np.uint8)
FIRST = np.moveaxis(VALUES, 2, 0)


def packed(folder, out="shards", source="in", **options):
    """As plain webdataset reads them: each sample's arrays, and the manifest."""
    path = dualtrain.pack(folder / source, folder / out, **options).path
    samples = webdataset.WebDataset(sorted(map(str, path.glob("*.tar"))), shardshuffle=False).decode()
    arrays = [[value for key, value in sample.items() if key.endswith("npy")] for sample in samples]
    return arrays, json.loads((path / "manifest.json").read_text())


@pytest.fixture
def inside(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


FILES = {
    "by pixel.tif": (lambda p: tifffile.imwrite(p, VALUES, photometric="minisblack", planarconfig="contig"), VALUES),
    "by band.tif": (
        lambda p: tifffile.imwrite(p, FIRST, photometric="minisblack", planarconfig="separate", byteorder=">"),
        VALUES,
    ),
    "pages.tif": (lambda p: tifffile.imwrite(p, FIRST, metadata=None), VALUES),
    "as it comes.tif": (lambda p: tifffile.imwrite(p, VALUES), VALUES),
    "appended.tif": (lambda p: [tifffile.imwrite(p, plane, append=True) for plane in FIRST], VALUES),
    "imagej.tif": (lambda p: tifffile.imwrite(p, FIRST, imagej=True, metadata={"axes": "CYX"}), VALUES),
    "a.ome.tif": (lambda p: tifffile.imwrite(p, FIRST[:2], metadata={"axes": "CYX"}), VALUES[..., :2]),
    "rgba.png": (lambda p: Image.fromarray(BYTES[..., :4]).save(p), BYTES[..., :4]),
    "deep.png": (lambda p: p.write_bytes(imagecodecs.png_encode(VALUES[..., :3].copy())), VALUES[..., :3]),
    "deep.jp2": (
        lambda p: p.write_bytes(imagecodecs.jpeg2k_encode(VALUES[..., :3].copy(), reversible=True)),
        VALUES[..., :3],
    ),
    "last.npy": (lambda p: np.save(p, VALUES), VALUES),
    "first.npy": (lambda p: np.save(p, FIRST), VALUES),
}


@pytest.mark.parametrize("name", FILES)
def test_every_channel_and_level_is_kept_with_and_without_the_option(inside, name, capsys):
    write, expected = FILES[name]
    write(inside / name)
    ((found,),), manifest = packed(inside.parent, channels="all")
    assert found.dtype == expected.dtype and np.array_equal(found, expected)
    assert "levels" in manifest and "Warning" not in capsys.readouterr().err
    assert packed(inside.parent, "plain")[1]["fingerprint"] == manifest["fingerprint"]


def test_an_opaque_png_loses_nothing_and_frames_and_levels_are_named(inside, capsys):
    Image.fromarray(BYTES[..., :3]).convert("RGBA").save(inside / "a.png")
    packed(inside.parent)
    assert "Warning" not in capsys.readouterr().err
    tifffile.imwrite(inside / "b.tif", FIRST, imagej=True, metadata={"axes": "ZYX"})
    packed(inside.parent, "again", bits=8, frames=False)
    said = " ".join(capsys.readouterr().err.split())
    assert (
        "'b.tif', have several frames or pages, and only the first is kept. --frames" in said and "lose levels" in said
    )


def test_a_list_chooses_and_shrinking_takes_no_channel_for_transparency(inside):
    Image.fromarray(np.dstack([BYTES[..., :3], 0 * BYTES[..., 0]])).save(inside / "a.png")
    ((found,),), _ = packed(inside.parent, channels="4,1", size=20)
    assert not found[..., 0].any() and np.array_equal(found[..., 1], Image.fromarray(BYTES[..., 0]).resize((18, 20)))


def test_floats_are_mapped_by_the_whole_sets_range_in_every_part(inside):
    for number in range(4):
        values = VALUES[..., :2] * np.float32(number + 1) - [2000, 0]
        values[0, 0] = -9999
        tifffile.imwrite(
            inside / f"{number}.tif",
            values,
            planarconfig="contig",
            photometric="minisblack",
            extratags=[(42113, "s", 0, "-9999")],
        )
    ((first,), _), manifest = packed(inside.parent, part="1/2")
    known = VALUES.reshape(-1, 6)[1:, :2].astype(float)
    ends = np.stack([known.min(0), 4 * known.max(0)], 1) - [[2000], [0]]
    assert manifest["packing"]["bands"]["range"] == ends.tolist() and not first[0, 0].any()
    assert np.abs(first.reshape(-1, 2)[1:] / 65535 * np.ptp(ends, axis=1) + ends[:, 0] - known + [2000, 0]).max() < 0.2


@pytest.mark.parametrize("name", ["a.tif", "a.npy"])
@pytest.mark.parametrize(
    ("shape", "frame"), [((5, 40, 48, 6), (40, 48, 6)), ((5, 2, 40, 48), (40, 48, 2)), ((40, 40, 5), (40, 40, 1))]
)
def test_an_arrays_frames_and_channels_are_told_apart(inside, name, shape, frame):
    (np.save if name == "a.npy" else tifffile.imwrite)(inside / name, np.zeros(shape, np.uint16))
    (found,), _ = packed(inside.parent, frames=True, channels="all")
    assert [each.shape for each in found] == [frame] * 5


def test_no_data_among_whole_numbers_becomes_0(inside):
    tifffile.imwrite(inside / "a.tif", np.array([[65535, 7]], np.uint16), extratags=[(42113, "s", 0, "65535")])
    assert packed(inside.parent, channels="all")[0][0][0].ravel().tolist() == [0, 7]


def test_a_given_range_clips_and_says_so(inside, capsys):
    np.save(inside / "a.npy", np.array([[-2000, -1000], [0, 1000]], np.int16))
    ((found,),), _ = packed(inside.parent, range="-1000:1000")
    assert found.ravel().tolist() == [0, 0, 32768, 65535] and "outside --range" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [{"image_column": "{Id}_{channel}.png", "channels": "red,green"}, {"image_column": "{Id}_red.png, {Id}_green.png"}],
)
def test_a_file_for_each_channel(inside, options):
    for place, colour in enumerate(("red", "green")):
        Image.fromarray(BYTES[..., place]).save(inside / f"x_{colour}.png")
    write_table(inside.parent / "t.csv", [{"Id": "x", "label": 1}])
    ((found,),), _ = packed(inside.parent, source="t.csv", **options)
    assert np.array_equal(found, BYTES[..., :2])


def test_an_odd_file_is_left_out_and_a_resumed_pack_gives_the_same(inside):
    for number in range(5):
        np.save(inside / f"{number}.npy", VALUES[..., : 6 - (number == 3)] + np.uint16(number))
    with pytest.raises(dualtrain.UserError, match=r"3\.npy: it has 5 channel\(s\), and the other images have 6"):
        packed(inside.parent)
    resumed, fresh = (packed(inside.parent, out, max_unreadable=0.5)[1] for out in ("shards", "fresh"))
    assert resumed == fresh and fresh["levels"]["highs"] == (VALUES.max((0, 1)) + 4).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": "0,1"}, "counts from 1"),
        ({"channels": [7]}, "number 7, and the images have 6"),
        ({"channels": "red"}, "a file for each channel"),
        ({"channels": "all", "format": "jpeg"}, "without loss"),
        ({"format": "png"}, "up to 4 channels"),
        ({"range": "5:1"}, "lower value first"),
        ({"range": "0:1,0:2"}, "2 pairs for 6"),
        ({"windows": "liver"}, "CENTRE:WIDTH"),
        ({"windows": ["brain"] * 6}, "36 channels"),
        ({"tile_size": 8}, "go with --mpp"),
        ({"series": True}, "needs DICOM"),
    ],
)
def test_options_that_cannot_be_meant_are_refused(inside, options, message):
    np.save(inside / "a.npy", VALUES)
    with pytest.raises(dualtrain.UserError, match=message):
        packed(inside.parent, **options)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_array_is_turned_upright_as_an_image_is(orientation):
    expected = upright(Image.fromarray(BYTES[..., :3]), orientation)
    assert np.array_equal(upright_array(BYTES[None, ..., :3], orientation)[0], expected)
