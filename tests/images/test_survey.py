"""What `pack` chooses by itself, where it stops, and how a run's choices then hold for raw input."""

import io
import json

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import dualtrain
from dualtrain import UserError
from dualtrain.data.containers.converting import _for_containers, converted
from dualtrain.images.settings import Packing
from dualtrain.packing.regions.cutting import Cutter
from dualtrain.packing.samples import Samples
from tests.support.results import read_table
from tests.support.stored import samples_of, through
from tests.support.tiny import tiny_recipe

RANDOM = np.random.default_rng(0)
BANDS = RANDOM.integers(0, 256, (24, 32, 6), np.uint8)
RGB = np.ascontiguousarray(BANDS[..., :3])


def tiff(values, **tags):
    tifffile.imwrite(file := io.BytesIO(), values, **tags)
    return file.getvalue()


def saved(pixels, kind, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def multispectral(values=BANDS):
    return tiff(values, photometric="minisblack", planarconfig="contig")


def stack(depth):
    return tiff(np.repeat(BANDS[None, ..., 0], depth, 0), photometric="minisblack", metadata=None)


def pages(*arrays):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for each in arrays:
            writer.write(each, metadata=None)
    return file.getvalue()


PHOTOS = {f"{number}.jpg": saved(RGB, "JPEG") for number in range(6)}


@pytest.mark.parametrize("container", ["folder", "tar in place"])
def test_photos_with_odd_files_among_them_stay_photos(tmp_path, container):
    odd = {
        "plain.png": saved(RGB, "PNG"),
        "alpha.png": saved(BANDS[..., :4], "PNG"),
        "deep.png": imagecodecs.png_encode(RGB * np.uint16(257)),
        "moving.gif": saved(RGB, "GIF", save_all=True, append_images=[Image.fromarray(RGB[::-1])]),
    }
    source = through(container, PHOTOS | odd, tmp_path)
    assert (source.packing.bands, source.packing.frames, source.packing.lossless) == (None, False, False)
    assert [each.shape for each in samples_of(source)] == [(1, 24, 32, 3)] * 10 and source.shapes.bits == 8


@pytest.mark.parametrize("container", ["folder", "tar in place"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    "odd",
    [tiff(np.dstack([RGB, RGB[..., 0] | 255]), photometric="rgb", extrasamples=[0]), tiff(RGB * np.uint16(257))],
    ids=["padded", "deep"],
)
def test_a_padded_or_deep_tiff_among_photos_is_a_photo(tmp_path, container, kind, odd):
    files = {f"{at}.{kind.lower()}": saved(RGB, kind) for at in range(6)}
    source = through(container, files | {"odd.tif": odd}, tmp_path)
    assert source.packing.bands is None and np.array_equal(samples_of(source)[6][0], RGB)
    assert source.read(0) == files[f"0.{kind.lower()}"]


def test_one_tiff_among_photos_keeps_only_itself_lossless(tmp_path):
    source = through("folder", PHOTOS | {"a.png": saved(RGB, "PNG"), "b.tif": tiff(RGB)}, tmp_path, size=16)
    assert [source.read(at)[:2] for at in (6, 7)] == [b"\xff\xd8", b"\x89P"]
    assert Packing.from_json(source.packing.to_json()) == source.packing


@pytest.mark.parametrize(
    "files",
    [
        {f"{at}.png": saved(RGB, "PNG") for at in range(4)} | {"odd.tif": saved(BANDS[..., :4], "TIFF")},
        PHOTOS | {f"cut{at}.png": saved(BANDS[..., :4], "PNG") for at in range(8)},
    ],
    ids=["a TIFF among PNGs", "many PNGs among JPEGs"],
)
def test_an_alpha_channel_among_pictures_is_transparency(tmp_path, files):
    assert through("folder", files, tmp_path).packing.bands is None


@pytest.mark.parametrize("band", [np.where(np.arange(32) < 20, 255, BANDS[..., 3]), 255 * np.eye(24, 32)])
def test_a_fourth_band_that_is_mostly_saturated_or_dark_is_kept(tmp_path, band):
    values = np.dstack([RGB, band.astype(np.uint8)])
    assert np.array_equal(samples_of(through("folder", {"a.tif": tiff(values)}, tmp_path))[0][0], values)


def test_a_good_share_of_deep_pngs_keeps_its_bits(tmp_path):
    deep = RGB + np.uint16(1000)
    files = {f"{at}.png": imagecodecs.png_encode(deep if at < 4 else RGB) for at in range(10)}
    assert np.array_equal(samples_of(through("folder", files, tmp_path))[0][0], deep)


@pytest.mark.parametrize("container", ["folder", "tar in place"])
@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize(("kind", "bits"), [("avif", 10), ("avif", 12), ("jpg", 12), ("jpg", 16)])
def test_deep_avifs_and_jpegs_keep_their_levels(tmp_path, container, bands, kind, bits):
    values = np.random.default_rng(0).integers(0, 2**bits, (24, 32, bands), np.uint16).squeeze()
    if kind == "avif":
        data = imagecodecs.avif_encode(values, level=100, bitspersample=bits)
    else:
        data = imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=bits)
    (found,) = samples_of(through(container, {f"a.{kind}": data}, tmp_path))
    assert np.array_equal((found.squeeze() / 65535 * (2**bits - 1)).round(), values)


def test_the_odd_deep_avif_among_photos_is_a_photo(tmp_path):
    odd = imagecodecs.avif_encode(RGB * np.uint16(4), bitspersample=10)
    source = through("folder", PHOTOS | {"odd.avif": odd}, tmp_path)
    assert (source.packing.bands, len(source), source.shapes.bits) == (None, 7, 8)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
@pytest.mark.parametrize("others", [tiff(RGB * np.uint16(16)), tiff(np.stack([RGB] * 2))], ids=["deep", "stacks"])
def test_cmyk_becomes_rgb_beside_deep_colour_and_stacks(tmp_path, kind, others):
    Image.fromarray(RGB).convert("CMYK").save(file := io.BytesIO(), kind)
    files = {"a.tif": others, "b.tif": others, f"c.{kind.lower()}": file.getvalue()}
    found = samples_of(through("folder", files, tmp_path, format="png"))
    assert np.array_equal(found[2][0], Image.open(file).convert("RGB"))


@pytest.mark.parametrize("bands", [1, 2, 4])
def test_an_animated_png_keeps_its_channels(tmp_path, bands):
    frames = np.stack([BANDS[..., :bands], BANDS[::-1, :, :bands]])
    files = {"a.png": imagecodecs.apng_encode(frames[..., 0] if bands == 1 else frames)}
    assert np.array_equal(samples_of(through("folder", files, tmp_path))[0], frames)


def test_transparency_is_laid_over_white_among_stacks_too(tmp_path):
    alpha = np.where(np.arange(32) < 20, 255, 0).astype(np.uint8) + 0 * RGB[..., 0]
    files = dict.fromkeys(("a.tif", "b.tif"), tiff(np.stack([RGB] * 2)))
    found = samples_of(through("folder", files | {"c.png": saved(np.dstack([RGB, alpha]), "PNG")}, tmp_path))
    assert np.array_equal(found[2][0], np.where(alpha[..., None], RGB, 255))


def test_a_runs_packing_inverts_the_frames_of_a_container_as_it_did_its_own(tmp_path):
    frames = np.moveaxis(BANDS, 2, 0)
    data = tiff(255 - frames, photometric="miniswhite", metadata={"axes": "ZYX"})
    packing = _for_containers(through("folder", {"a.tif": data}, tmp_path).packing)
    assert np.array_equal([imagecodecs.imread(each.data) for each in converted(data, packing)], frames)


def test_a_lossless_file_stays_so_when_shrunk_or_cut_and_a_jpeg_beside_it_stays_a_jpeg(tmp_path):
    source = through(
        "folder", {"a.tif": tiff(RGB), "b.jpg": PHOTOS["0.jpg"]}, tmp_path, size=16, roi=dualtrain.Roi(mirror="left")
    )
    assert [source.read(at)[:2] for at in range(2)] == [b"\x89P", b"\xff\xd8"]


@pytest.mark.parametrize("container", ["folder", "tfrecord"])
@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        (PHOTOS | {"odd.tif": multispectral()}, "--channels"),
        (PHOTOS | {"odd.tif": tiff(BANDS[..., :4], photometric="rgb", extrasamples=[0])}, "--channels"),
        (PHOTOS | {"odd.tif": tiff(RGB * np.uint16(16))}, "--channels"),
        (PHOTOS | {"odd.tif": tiff(np.stack([RGB] * 3), photometric="rgb")}, "--frames"),
        ({"a.tif": tiff(RGB), "b.tif": tiff(RGB), "odd.tif": multispectral()}, "--channels"),
        ({"odd.tif": pages(RGB[:8, :8], RGB)}, "--no-frames"),
        ({"odd.tif": pages(RGB, RGB[:12, :16])}, "--no-frames"),
        ({"odd.tif": pages(RGB, RGB[::2, ::2, 0] // 128)}, "--no-frames"),
        ({"odd.tif": pages(np.tile(RGB, (8, 8, 1)), np.tile(RGB[::-1], (4, 4, 1)))}, "--no-frames"),
    ],
)
def test_an_ambiguous_source_stops_before_any_work(tmp_path, container, files, remedy):
    with pytest.raises(UserError, match=remedy):
        through(container, files, tmp_path)
    assert not (tmp_path / "shards").exists()


def test_options_can_let_pixels_go(tmp_path):
    with pytest.raises(UserError, match="--format jpeg would lose"):
        through("folder", {"a.tif": multispectral()}, tmp_path, format="jpeg")
    files = {"a.tif": multispectral(), "b.tif": pages(RGB, RGB[:, :20])}
    found = samples_of(through("folder", files, tmp_path, channels="rgb", frames=False))
    assert np.array_equal(found, [RGB[None]] * 2)


def test_a_thumbnail_is_no_second_image(tmp_path):
    assert np.array_equal(samples_of(through("folder", {"a.tif": pages(RGB, RGB[::5, ::5])}, tmp_path))[0][0], RGB)


@pytest.mark.parametrize("method", [None, *Image.Resampling])
def test_an_unmarked_reduction_is_no_second_image(tmp_path, method):
    half = RGB[::2, ::2] if method is None else np.asarray(Image.fromarray(RGB).resize((16, 12), method))
    assert np.array_equal(samples_of(through("folder", {"a.tif": pages(RGB, half)}, tmp_path))[0][0], RGB)


@pytest.mark.parametrize(("depths", "shapes"), [((5, 5), [(1, 5)] * 2), ((5, 7), [(5, 1), (7, 1)]), ((40,), [(40, 1)])])
def test_unnamed_pages_are_channels_only_if_they_are_few_and_as_many_in_each_file(tmp_path, depths, shapes):
    found = samples_of(through("folder", {f"{at}.tif": stack(each) for at, each in enumerate(depths)}, tmp_path))
    assert [each.shape[::3] for each in found] == shapes


@pytest.mark.parametrize("tags", [{"imagej": True, "metadata": {"axes": "ZYX"}}, {"metadata": None}, {}])
def test_a_colour_table_changes_nothing_about_which_frames_are_kept(tmp_path, tags):
    table, places = RANDOM.integers(0, 256, (3, 256), np.uint16), np.moveaxis(BANDS, 2, 0)
    files = {"a.tif": tiff(places, colormap=table * 257, **tags)}
    assert np.array_equal(samples_of(through("folder", files, tmp_path))[0], table.T[places])


def test_a_colour_table_of_16_bits_costs_no_level(tmp_path):
    values, table = BANDS[..., 0] + np.uint16(1000), np.tile(np.arange(2**16, dtype=np.uint16), (3, 1))
    found = samples_of(through("folder", {"a.tif": tiff(values, colormap=table)}, tmp_path))
    assert np.array_equal(found[0].squeeze(), values)


def test_frames_in_which_white_is_zero_equal_their_twins(tmp_path):
    frames, tags = np.moveaxis(BANDS, 2, 0), {"metadata": {"axes": "ZYX"}}
    files = {"a.tif": tiff(frames, **tags), "b.tif": tiff(255 - frames, photometric="miniswhite", **tags)}
    assert np.array_equal(samples_of(through("folder", files, tmp_path)), [frames[..., None]] * 2)


@pytest.mark.parametrize("bands", [1, 3])
def test_an_opaque_alpha_channel_costs_a_png_none_of_its_16_bits(tmp_path, bands):
    values = RGB[..., :bands] + np.uint16(1000)
    files = {"a.png": imagecodecs.png_encode(np.dstack([values, values[..., 0] | 65535]))}
    assert np.array_equal(samples_of(through("folder", files, tmp_path))[0][0], values)


def test_a_cut_out_is_laid_over_white_unless_its_alpha_hides_a_picture(tmp_path):
    alpha = np.where(np.arange(32) < 20, 255, 0).astype(np.uint8) + 0 * RGB[..., 0]
    hiding, cut_out = np.dstack([RGB, alpha]), np.dstack([RGB * (alpha[..., None] > 0), alpha])
    found = samples_of(through("zip", {"a.png": saved(cut_out, "PNG")}, tmp_path))[0][0]
    assert np.array_equal(found, np.where(alpha[..., None], RGB, 255))
    files = {"a.png": saved(hiding, "PNG"), "b.png": saved(hiding, "PNG"), "c.png": saved(RGB, "PNG")}
    (tmp_path / "other").mkdir()
    found = samples_of(through("zip", files, tmp_path / "other"))
    assert np.array_equal(found[0][0], hiding) and np.array_equal(found[2][0], np.dstack([RGB, alpha | 255]))


@pytest.mark.parametrize(
    ("fill", "top", "ends"),
    [(-9999, 1, (0, 1)), (-999.9, 1, (0, 1)), (1e20, 1, (0, 1)), (9999, 8000, (0, 9999)), (-5000, 1, (-5000, 1))],
)
def test_an_undeclared_fill_value_is_no_part_of_the_range(tmp_path, fill, top, ends):
    values = np.linspace(0, top, 24 * 32, dtype=np.float32).reshape(24, 32)
    values[5] = fill
    files = {"a.tif": tiff(values), "b.tif": tiff(np.full_like(values, fill))}
    assert through("folder", files, tmp_path).packing.bands.range == (ends,)


def test_every_part_makes_the_choices_of_the_whole(tmp_path):
    files = {f"{number:02}.tif": tiff(RGB) for number in range(40)} | {
        "41.tif": tiff(RGB * np.float32(-2), photometric="rgb")
    }
    whole = through("folder", files, tmp_path).packing
    manifest = dualtrain.pack(tmp_path / "in", tmp_path / "part", part="1/2").path / "manifest.json"
    assert Packing.from_json(json.loads(manifest.read_text())["packing"]) == whole and whole.bands.range[0] == (
        -510,
        255,
    )


def test_a_stored_packing_that_took_the_first_three_bands_as_a_jpeg_still_does(tmp_path):
    (tmp_path / "a.tif").write_bytes(multispectral())
    packing = Packing.from_json({"size": None, "format": None, "quality": 90})
    (image,) = Cutter(Samples(tmp_path, ["a.tif"], ["a"], {}), packing, None)(0).images
    assert (image.extension, image.shape.channels) == ("jpg", 3)


def test_a_run_on_photos_refuses_input_that_would_lose_pixels(recipe, tmp_path):
    (tmp_path / "a.tif").write_bytes(multispectral())
    (tmp_path / "b.tif").write_bytes(stack(5))
    model = dualtrain.load(run := dualtrain.train(recipe, {"train.epochs": 1}).dir, device="cpu")
    with pytest.raises(UserError, match="--no-frames"):
        dualtrain.predict(run, through("folder", {"a.tif": stack(40)}, tmp_path).path, tmp_path / "out.csv")
    for name in ("a.tif", "b.tif"):
        with pytest.raises(UserError, match=name):
            model([tmp_path / name])


@pytest.mark.slow
def test_a_run_on_a_tar_of_stacks_scores_raw_files_and_other_tars_as_it_did_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files = {
        f"all/{'ab'[at % 2]}/{at}.tif": tiff(
            RANDOM.normal(at % 2, 1, (2 + at % 3, 5, 24, 32)).astype("f4"), imagej=True, metadata={"axes": "ZCYX"}
        )
        for at in range(24)
    }
    through("tar in place", files, tmp_path)
    keys = {"data.validation": {"folds": 3}, "train.batch_size": 8, "train.epochs": 1}
    run = dualtrain.train(tiny_recipe(tmp_path / "in.tar", tmp_path / "run", keys))
    rows = read_table(run.dir / "predictions.csv")[:3]
    names, expected = [f"{row['id']}.tif" for row in rows], [float(row["score_b"]) for row in rows]
    given = [files[names[0]], files[names[1]], files[names[2]]]
    assert dualtrain.load(run.dir, device="cpu")(given)[:, 1] == pytest.approx(expected, abs=1e-4)
    (tmp_path / "few").mkdir()
    through("tar in place", {name: files[name] for name in names}, tmp_path / "few")
    again = read_table(dualtrain.predict(run.dir, tmp_path / "few/in.tar", tmp_path / "few.csv").path)
    assert [float(row["score_b"]) for row in again] == pytest.approx(expected, abs=1e-4)
    assert dualtrain.train(tiny_recipe(tmp_path / "in.tar", tmp_path / "run", keys)).metrics == run.metrics
