import io
import json
import tarfile
from contextlib import closing

import numpy as np
import pytest
import tifffile
from PIL import Image

import dualtrain
from dualtrain.images.shapes import UnreadableImage
from dualtrain.images.slides import open_slide
from tests.support.instruments import TILE, tissue, write_slide

PIXELS = tissue(np.random.default_rng(0), (1, 2), 4, 6)
TISSUE = [[x, y] for y in range(TILE, 5 * TILE, TILE) for x in range(TILE, 7 * TILE, TILE)]


@pytest.fixture(params=["tif", "svs"])
def write(request, tmp_path):
    if request.param == "svs":
        pytest.importorskip("openslide")
    (tmp_path / "in").mkdir()
    return lambda name, pixels=PIXELS, **options: write_slide(
        tmp_path / f"in/{name}.{request.param}", pixels, aperio=request.param == "svs", **options
    )


def tiles(folder, out="shards", **options):
    """Of the first slide: the corners, and the pixels."""
    result = dualtrain.pack(folder / "in", folder / out, **{"mpp": 0.5, "tile_size": TILE, "format": "png"} | options)
    with tarfile.open(result.path / "shard-000000.tar") as tar:
        files = [
            (name, tar.extractfile(name).read()) for name in tar.getnames() if name.startswith(tar.getnames()[0][:9])
        ]
    return (
        json.loads(files[-1][1])["tile_corners"],
        [np.asarray(Image.open(io.BytesIO(data))) for _, data in files[:-1]],
        result,
    )


def test_all_the_tissue_is_found_and_each_tile_is_the_slides_own(write, tmp_path):
    pixels = PIXELS.copy()
    pixels[:TILE, :TILE], pixels[-TILE:, -TILE:] = 0, (225, 200, 220)  # A part not scanned, and a pale, lone piece.
    write("a", pixels, mpp=0.499)
    Image.fromarray(pixels).save(tmp_path / "in/preview.jpg")
    corners, found, result = tiles(tmp_path)
    assert corners == [*TISSUE, [7 * TILE, 5 * TILE]] and result.samples == 1
    assert all(
        np.array_equal(tile, pixels[y : y + TILE, x : x + TILE]) for (x, y), tile in zip(corners, found, strict=True)
    )


@pytest.mark.parametrize(("mpp", "side"), [(1, 64), (2, 128), (0.75, 48)])
def test_another_scale_comes_from_the_right_level(write, tmp_path, mpp, side):
    write("a")
    corners, found, _ = tiles(tmp_path, mpp=mpp)
    expected = Image.fromarray(PIXELS[:side, :side]).resize((TILE, TILE))
    assert corners[:2] == [[0, 0], [side, 0]] and np.abs(found[0].astype(int) - expected).mean() < 2


def test_a_damaged_tile_is_left_out_and_the_rest_is_kept(write, tmp_path, capsys):
    path = write("a")
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[10])
        file.write(bytes(40))
    assert tiles(tmp_path, workers=2)[0] == [corner for corner in TISSUE if corner != [2 * TILE, TILE]]
    assert "have damaged tiles, which are left out" in " ".join(capsys.readouterr().err.split())


def test_a_slide_without_a_scale_or_tissue_is_named_and_the_pack_goes_on(write, tmp_path, capsys):
    write("a"), write("b", mpp=None), write("c", PIXELS * 0 + 240)
    corners, _, result = tiles(tmp_path, max_unreadable=0.7, max_tiles=5)
    assert [reason[:22] for reason in result.unreadable.values()] == [
        "it does not give its m",
        "no tissue was found on",
    ]
    assert len(corners) == 5 and corners[-1] == TISSUE[-1] and "--max-tiles" in capsys.readouterr().err
    assert tiles(tmp_path, "assumed", max_unreadable=0.5, assumed_mpp=0.5)[2].samples == 2


@pytest.mark.parametrize("colours", ["rgb", "ycbcr"])
def test_aperios_jpeg_tiles_are_read_as_openslide_reads_them(tmp_path, colours):
    openslide = pytest.importorskip("openslide")
    (tmp_path / "in").mkdir()
    path = write_slide(
        tmp_path / "in/a.svs", PIXELS, aperio=True, compression="jpeg", compressionargs={"outcolorspace": colours}
    )
    corners, found, _ = tiles(tmp_path)
    expected = [openslide.OpenSlide(path).read_region(corner, 0, (TILE, TILE)).convert("RGB") for corner in corners]
    assert corners == TISSUE and np.abs(np.array(found, int) - np.array(expected)).max() <= 1


def test_dim_glass_is_no_tissue_and_other_colours_are_refused(tmp_path):
    (tmp_path / "in").mkdir()
    write_slide(tmp_path / "in/a.tif", (PIXELS * 0.75).astype(np.uint8))
    write_slide(tmp_path / "in/b.tif", PIXELS[..., 0], photometric="miniswhite")
    corners, _, result = tiles(tmp_path, max_unreadable=0.5)
    assert corners == TISSUE and "MINISWHITE" in result.unreadable["b.tif"]


@pytest.mark.parametrize(
    ("description", "resolution", "mpp"),
    [
        ('<OME><Pixels PhysicalSizeX="250" PhysicalSizeXUnit="nm"/></OME>', (1, 1), 0.25),
        ('<OME><Pixels PhysicalSizeX="0.5"/></OME>', (1, 1), 0.5),
        ("ImageJ=1.54\nunit=micron", (4, 4), 0.25),
        ("ImageJ=1.54\nunit=micron", (4, 2), None),
    ],
)
def test_the_scale_is_read_where_other_programs_write_it(tmp_path, description, resolution, mpp):
    options = {"description": description, "resolution": resolution, "resolutionunit": "NONE", "metadata": None}
    tifffile.imwrite(tmp_path / "slide.tif", PIXELS, tile=(TILE, TILE), **options)
    with closing(open_slide(tmp_path / "slide.tif")) as slide:
        assert slide.mpp == pytest.approx(mpp)


def test_a_slide_of_16_bits_or_without_its_end_is_unreadable(tmp_path):
    tifffile.imwrite(tmp_path / "deep.tif", PIXELS.astype(np.uint16), tile=(TILE, TILE))
    with pytest.raises(UnreadableImage, match="8 bits, not uint16"):
        open_slide(tmp_path / "deep.tif")
    tifffile.imwrite(tmp_path / "cut.tif", PIXELS, tile=(TILE, TILE))
    (tmp_path / "cut.tif").write_bytes((tmp_path / "cut.tif").read_bytes()[:-100])
    with closing(open_slide(tmp_path / "cut.tif")) as slide:
        assert (slide.read(0, 0, 0, TILE, TILE) == PIXELS[:TILE, :TILE]).all()
        with pytest.raises(UnreadableImage, match="ends before this tile"):
            slide.read(0, 0, 0, *PIXELS.shape[:2])
