"""Masks as people have them all reach the shards as the same classes."""

import json
import re
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

import dualtrain
from dualtrain.data.shards import ShardSet
from dualtrain.images import rasters
from dualtrain.images.rasters import Rectangle
from dualtrain.packing.masks import files
from tests.support.masks import decoded_by_pycocotools, scene, write_scenes
from tests.support.tables import write_table

COLOURS = np.array([[0, 0, 0], [0, 255, 0], [255, 0, 0]], np.uint8)


def packed(folder, masks="masks", **options):
    stored = ShardSet(dualtrain.pack(folder / "images", folder / "shards", masks=folder / masks, **options).path).masks
    return stored.masking, [stored.whole_mask(index) for index in range(len(stored.sizes))]


def with_palette(mask):
    picture = Image.fromarray(mask).convert("P")
    picture.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    return picture


@pytest.mark.parametrize(
    ("draw", "name", "classes"),
    [
        (Image.fromarray, "{}.png", ("1", "2")),
        (Image.fromarray, "{}_mask.tif", ("1", "2")),
        (lambda mask: Image.fromarray(mask.astype(np.uint16)), "{}-gt.png", ("1", "2")),
        (with_palette, "{}_label.png", ("1", "2")),
        (lambda mask: Image.fromarray(COLOURS[mask]), "{}.png", ("#00ff00", "#ff0000")),
        (lambda mask: Image.fromarray(mask.repeat(2, 0).repeat(2, 1)), "{}.png", ("1", "2")),
    ],
)
def test_pictures_of_numbers_palettes_and_colours(tmp_path, draw, name, classes):
    truth = write_scenes(tmp_path, draw=draw, name=name)
    masking, masks = packed(tmp_path)
    assert masking.classes == ("background", *classes)
    assert np.array_equal(np.concatenate(masks), truth)


@pytest.mark.parametrize("name", ["{}.png", "{}.gif", "{}.jpg"])
def test_black_and_white_with_jpegs_grey_edges(tmp_path, name):
    truth = write_scenes(tmp_path, draw=lambda mask: Image.fromarray((mask > 0).astype(np.uint8) * 255), name=name)
    masking, masks = packed(tmp_path)
    assert masking.classes == ("background", "foreground")
    assert np.array_equal(np.concatenate(masks), np.greater(truth, 0))


@pytest.mark.parametrize(
    ("levels", "name"),
    [
        (np.uint8([255, 0, 0]), "{}.png"),
        (np.uint8([255, 0, 0]), "{}.jpg"),
        (np.uint16([65535, 0, 0]), "{}.tif"),
        (np.uint8([255, 0, 64]), "{}.png"),
        (np.uint8([[250, 250, 245], [0, 0, 0], [0, 0, 0]]), "{}.png"),
        (np.uint8([[255, 255, 255], [0, 0, 0], [255, 0, 0]]), "{}.png"),
    ],
)
def test_black_on_white_is_asked_about_and_either_answer_works(tmp_path, levels, name):
    truth = np.array(write_scenes(tmp_path, draw=lambda mask: Image.fromarray(levels[mask]), name=name))
    with pytest.raises(dualtrain.UserError, match="black may mark the objects") as refusal:
        packed(tmp_path)
    black_objects, white_objects = re.findall(r"--mask-classes '(.*?)'", str(refusal.value))
    assert np.array_equal(np.concatenate(packed(tmp_path, mask_classes=black_objects)[1]) > 0, truth > 0)
    shutil.rmtree(tmp_path / "shards")
    assert np.array_equal(np.concatenate(packed(tmp_path, mask_classes=white_objects)[1]) == 1, truth == 0)


@pytest.mark.parametrize("name", ["{}.png", "{}.jpg"])
def test_thin_black_lines_on_white(tmp_path, name):
    cracks = np.indices((48, 72))[1] % 30 == 15
    write_scenes(tmp_path, draw=lambda _: Image.fromarray(~cracks).convert("L"), name=name)
    with pytest.raises(dualtrain.UserError, match="black may mark the objects") as refusal:
        packed(tmp_path, mask_classes="*=crack")
    masking, masks = packed(tmp_path, mask_classes=re.findall(r"--mask-classes '(.*?)'", str(refusal.value))[0])
    assert masking.classes == ("background", "crack") and np.array_equal(np.concatenate(masks), [cracks] * 4)
    shutil.rmtree(tmp_path / "shards")
    with pytest.raises(dualtrain.UserError, match="black may mark the objects"):
        packed(tmp_path)


def test_class_numbers_within_a_border_without_labels(tmp_path):
    def framed(mask):
        return np.pad(mask[1:-1, 1:-1], 1, constant_values=255)

    truth = write_scenes(tmp_path, draw=lambda mask: Image.fromarray(framed(mask)))
    assert np.array_equal(np.concatenate(packed(tmp_path)[1]), [framed(each) for each in truth])


@pytest.mark.parametrize(
    "levels",
    [np.uint8([255, 128, 128]), np.uint8([255, 30, 30]), np.uint8([250, 128, 128]), np.uint16([65535, 30000, 30000])],
)
def test_grey_objects_on_white_have_a_background(tmp_path, levels):
    truth = write_scenes(tmp_path, draw=lambda mask: Image.fromarray(levels[mask]))
    masking, masks = packed(tmp_path)
    assert masking.classes == ("background", "foreground")
    assert np.array_equal(np.concatenate(masks), np.greater(truth, 0))


def test_masks_that_are_half_white_are_not_asked_about(tmp_path):
    shore = np.indices((48, 72))[1] < 40
    write_scenes(tmp_path, draw=lambda _: Image.fromarray(shore))
    assert np.array_equal(np.concatenate(packed(tmp_path)[1]), [shore] * 4)


def test_the_seams_of_a_large_mask_are_not_its_border(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_TALLIED_SIDE", 8)
    filled = np.pad(np.ones((46, 70), bool), 1)
    write_scenes(tmp_path, draw=lambda _: Image.fromarray(filled))
    assert np.array_equal(np.concatenate(packed(tmp_path)[1]), [filled] * 4)


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ("255=background", "nothing to find"),
        ("255=background,*=cell", "also hold 0"),
        ("255=background,128=cell", "also hold 0"),
    ],
)
def test_classes_that_would_lose_black_objects_are_refused(tmp_path, classes, message):
    write_scenes(tmp_path, draw=lambda mask: Image.fromarray(np.uint8([255, 0, 128])[mask]))
    with pytest.raises(dualtrain.UserError, match=message):
        packed(tmp_path, mask_classes=classes)


def write_class_folders(folder, **classes):
    for name, planes in classes.items():
        (folder / "masks" / name).mkdir()
        for index, plane in enumerate(planes):
            Image.fromarray(plane).save(folder / "masks" / name / f"{index:02d}.png")


def test_folders_of_classes_of_which_one_is_black_on_white_are_refused(tmp_path):
    truth = np.array(write_scenes(tmp_path, draw=None))
    write_class_folders(tmp_path, box=truth == 1, spot=truth != 2)
    with pytest.raises(dualtrain.UserError, match=r"masks of 'box' are black along"):
        packed(tmp_path, mask_classes="0=foreground,255=background")


def test_folders_of_classes_may_mark_with_different_values(tmp_path):
    truth = np.array(write_scenes(tmp_path, draw=None))
    write_class_folders(tmp_path, box=np.uint8(truth == 1), field=truth == 0)
    masking, masks = packed(tmp_path, mask_classes="1=box,255=field")
    assert masking.classes == ("background", "box", "field")
    assert np.array_equal(np.concatenate(masks), np.array([2, 1, 0])[truth])


def test_a_folder_of_the_background_is_no_class_of_its_own(tmp_path):
    truth = np.array(write_scenes(tmp_path, draw=None))
    write_class_folders(tmp_path, Background=truth == 0, box=truth == 1, spot=truth == 2)
    masking, masks = packed(tmp_path)
    assert masking.classes == ("background", "box", "spot") and np.array_equal(np.concatenate(masks), truth)


def test_folders_of_classes_that_are_black_on_white(tmp_path):
    truth = np.array(write_scenes(tmp_path, draw=None))
    write_class_folders(tmp_path, box=truth != 1, spot=truth != 2)
    with pytest.raises(dualtrain.UserError, match="black may mark the objects"):
        packed(tmp_path)
    masking, masks = packed(tmp_path, mask_classes="0=object,255=background")
    assert masking.classes == ("background", "box", "spot") and np.array_equal(np.concatenate(masks), truth)


def test_masks_in_matplotlibs_default_colours_have_a_background(tmp_path):
    from matplotlib import colormaps

    def draw(mask):
        return Image.fromarray(colormaps["viridis"]((mask > 0) * 1.0, bytes=True)[..., :3])

    truth = write_scenes(tmp_path, draw=draw)
    masking, masks = packed(tmp_path)
    assert masking.classes == ("background", "foreground")
    assert np.array_equal(np.concatenate(masks), np.greater(truth, 0))


def test_classes_can_be_named_joined_and_ignored(tmp_path):
    truth = np.array(write_scenes(tmp_path))
    masking, masks = packed(tmp_path, mask_classes="1=lesion,2=ignore")
    assert masking.classes == ("background", "lesion")
    assert np.array_equal(np.concatenate(masks), np.where(truth == 2, 255, truth))


def test_folders_of_classes_that_overlap(tmp_path):
    truth = np.array(write_scenes(tmp_path, draw=None))
    write_class_folders(tmp_path, any=truth > 0, red=truth == 1)
    masking, masks = packed(tmp_path)
    assert masking.overlapping and masking.classes == ("any", "red")
    assert np.array_equal(masks, np.stack([truth > 0, truth == 1], 1))


def run_lengths(plane, order):
    edges = np.flatnonzero(np.diff(plane.ravel(order), prepend=False, append=False)).reshape(-1, 2)
    return " ".join(f"{start + 1} {stop - start}" for start, stop in edges)


@pytest.mark.parametrize(("order", "found"), [("F", "columns"), ("C", "rows")])
def test_run_length_codes_in_either_order(tmp_path, order, found):
    truth = write_scenes(tmp_path, draw=None)
    rows = [
        {"ImageId": f"{index:02d}", "ClassId": number, "EncodedPixels": run_lengths(mask == number, order)}
        for index, mask in enumerate(truth)
        for number in (1, 2)
    ]
    write_table(tmp_path / "codes.csv", rows)
    masking, masks = packed(tmp_path, "codes.csv")
    assert masking.run_order == found and np.array_equal(np.concatenate(masks), truth)


def test_run_length_codes_agree_with_pycocotools(tmp_path):
    write_scenes(tmp_path, draw=None)
    edges = [np.sort(np.random.default_rng(seed).choice(48 * 72 + 1, 40, False)).reshape(-1, 2) for seed in range(3)]
    codes = [*(" ".join(f"{start + 1} {stop - start}" for start, stop in each) for each in edges), "1 5 3450 7"]
    write_table(tmp_path / "codes.csv", [{"id": f"{at:02d}", "rle": code} for at, code in enumerate(codes)])
    masks = np.concatenate(packed(tmp_path, "codes.csv", run_order="columns")[1])
    assert np.array_equal(masks, [decoded_by_pycocotools(code, (48, 72)) for code in codes])


def test_the_order_of_codes_for_square_images_must_be_given(tmp_path):
    truth = write_scenes(tmp_path, draw=None, size=(48, 48))
    write_table(
        tmp_path / "codes.csv",
        [{"id": f"{at:02d}", "rle": run_lengths(each > 0, "C")} for at, each in enumerate(truth)],
    )
    with pytest.raises(dualtrain.UserError, match="--run-order"):
        packed(tmp_path, "codes.csv")
    assert np.array_equal(np.concatenate(packed(tmp_path, "codes.csv", run_order="rows")[1]), np.greater(truth, 0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", ["coco", "geojson"])
def test_polygons_agree_with_pycocotools(tmp_path, form):
    coco = pytest.importorskip("pycocotools.mask")
    write_scenes(tmp_path, 2, draw=None)
    outline = [[5.5, 3], [60, 10.2], [40, 44], [12, 30]]
    flat = [np.ravel(outline).tolist()]
    content = {
        "images": [{"id": at, "file_name": f"{at:02d}.png", "height": 48, "width": 72} for at in range(2)],
        "categories": [{"id": 7, "name": "roof"}],
        "annotations": [{"image_id": 0, "category_id": 7, "segmentation": flat}],
    }
    (tmp_path / "coco.json").write_text(json.dumps(content))
    feature = {"geometry": {"type": "Polygon", "coordinates": [outline]}, "properties": {"class": "roof"}}
    for name, features in (("00", [feature]), ("01", [])):
        (tmp_path / "masks" / f"{name}.geojson").write_text(json.dumps({"features": features}))
    masking, masks = packed(tmp_path, "coco.json" if form == "coco" else "masks")
    assert masking.classes == ("background", "roof") and not masks[1].any()
    assert np.array_equal(masks[0][0], coco.decode(coco.frPyObjects(flat, 48, 72))[..., 0])


def test_an_image_without_a_mask_stops_the_command_until_its_meaning_is_given(tmp_path):
    write_scenes(tmp_path)
    (tmp_path / "masks/01.png").unlink()
    with pytest.raises(dualtrain.UserError, match=r"01.png.*--missing-masks"):
        packed(tmp_path)
    assert [mask.any() for mask in packed(tmp_path, missing_masks="empty")[1]] == [True, False, True, True]
    assert (
        dualtrain.pack(tmp_path / "images", tmp_path / "few", masks=tmp_path / "masks", missing_masks="skip").samples
        == 3
    )


def test_a_mask_of_another_shape_is_named(tmp_path):
    write_scenes(tmp_path, draw=lambda mask: Image.fromarray(mask.T.copy()))
    with pytest.raises(dualtrain.UserError, match="is 72x48 px, and its image 48x72"):
        packed(tmp_path)


def test_other_masks_give_another_fingerprint(tmp_path):
    write_scenes(tmp_path)
    one, other = (
        dualtrain.pack(tmp_path / "images", tmp_path / name, masks=tmp_path / "masks", mask_classes=classes)
        for name, classes in (("one", "1=a,2=b"), ("other", "1=a,2=a"))
    )
    assert one.fingerprint != other.fingerprint


def test_any_rectangle_of_a_huge_tiff_comes_back_from_its_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(rasters, "MOST_WHOLE_PIXELS", 100_000)
    write_scenes(tmp_path, 0)
    pixels, mask = scene(0, (700, 1100))
    tifffile.imwrite(tmp_path / "images/a.tif", pixels, tile=(256, 256))
    tifffile.imwrite(tmp_path / "masks/a.tif", mask, tile=(256, 256))
    stored = ShardSet(dualtrain.pack(tmp_path / "images", tmp_path / "shards", masks=tmp_path / "masks").path).masks
    for rectangle in (Rectangle(0, 0, 700, 1100), Rectangle(500, 1000, 30, 100)):
        assert np.array_equal(stored.pixels(0, rectangle), pixels[rectangle.slices])
        assert np.array_equal(stored.mask(0, rectangle)[0], mask[rectangle.slices])
    assert stored.counts.tolist() == [np.bincount(mask.ravel()).tolist()]
    assert [mask[tuple(stored.marked_pixel(0, share, 0.7))] for share in (0.2, 0.8)] == [1, 2]


def moved(folder, names):
    for old, new in names.items():
        (folder / new).parent.mkdir(parents=True, exist_ok=True)
        (folder / old).rename(folder / new)


@pytest.mark.parametrize(
    ("image", "mask", "option"),
    [
        ("{split}/images/{at}.png", "{split}/masks/{at}.png", ""),
        ("{at}.jpg", "{at}.png", ""),
        ("{at}.bmp", "{at}.png", ""),
        ("{at}.jpg", "{at}.png", "*.png"),
        ("{name}.png", "{name}_mask.png", ""),
    ],
)
def test_masks_within_the_images_folder(tmp_path, image, mask, option):
    truth = write_scenes(tmp_path)
    for at, name in enumerate(("a", "b", "c", "c_2")):
        parts = {"split": ("train", "val")[at // 2], "at": at, "name": name}
        moved(tmp_path, {f"images/{at:02d}.png": f"images/{image.format(**parts)}"})
        moved(tmp_path, {f"masks/{at:02d}.png": f"images/{mask.format(**parts)}"})
    assert np.array_equal(np.concatenate(packed(tmp_path, f"images/{option}")[1]), truth)


def test_an_image_does_not_take_its_namesakes_mask(tmp_path):
    write_scenes(tmp_path, 2)
    (tmp_path / "masks/01.png").unlink()
    moved(tmp_path, {"images/00.png": "images/p/scan/a.png", "images/01.png": "images/q/scan/a.png"})
    moved(tmp_path, {"masks/00.png": "masks/p/scan/a.png"})
    with pytest.raises(dualtrain.UserError, match=r"q/scan/a\.png.*have no mask"):
        packed(tmp_path)


def test_a_pattern_that_fits_no_mask_is_refused(tmp_path):
    write_scenes(tmp_path, name="{}_mask.png")
    with pytest.raises(dualtrain.UserError, match="They end in '_mask'"):
        packed(tmp_path, "masks/*_gt.png")


def test_each_class_folder_may_have_its_own_ending(tmp_path):
    truth = write_scenes(tmp_path, draw=None)
    for number, name in enumerate(("box", "spot"), 1):
        (tmp_path / "masks" / name).mkdir()
        for index, mask in enumerate(truth):
            Image.fromarray(mask == number).save(tmp_path / "masks" / name / f"{index:02d}_{name}.png")
    masking, masks = packed(tmp_path)
    assert masking.classes == ("background", "box", "spot") and np.array_equal(np.concatenate(masks), truth)


@pytest.mark.parametrize(("name", "alpha"), [("{}.png", 100), ("{}.tif", 255)])
def test_overlays_with_transparency(tmp_path, name, alpha):
    def draw(mask):
        return Image.fromarray(np.dstack([COLOURS[mask], (mask > 0) * np.uint8(alpha)]))

    truth = write_scenes(tmp_path, draw=draw, name=name)
    assert np.array_equal(np.concatenate(packed(tmp_path)[1]), truth)


def test_a_mask_of_several_pages_is_refused(tmp_path):
    for index, mask in enumerate(write_scenes(tmp_path, draw=None)):
        tifffile.imwrite(tmp_path / f"masks/{index:02d}.tif", np.stack([mask == 1, mask == 2]).astype(np.uint8))
    with pytest.raises(dualtrain.UserError, match="several pages"):
        packed(tmp_path)


def test_a_colour_of_mere_specks_in_jpegs_is_not_lost(tmp_path):
    def draw(mask):
        mask = np.minimum(mask, 1)
        mask[3:7, 3:7] = 2
        return Image.fromarray(COLOURS[mask])

    write_scenes(tmp_path, draw=draw, name="{}.jpg")
    with pytest.raises(dualtrain.UserError, match="specks of other colours"):
        packed(tmp_path)
    assert all((mask == 2).any() for mask in packed(tmp_path, mask_classes="#00ff00=leaf,#ff0000=spot")[1])


def test_255_is_ignored_among_many_class_numbers(tmp_path, capsys):
    numbers = np.append(np.arange(143), 255).astype(np.uint8).reshape(12, 12).repeat(4, 0).repeat(6, 1)
    write_scenes(tmp_path, draw=lambda _: Image.fromarray(numbers))
    masking, masks = packed(tmp_path)
    assert len(masking.classes) == 143 and np.array_equal(masks[0][0], numbers)
    assert "marks pixels without a label" in "".join(capsys.readouterr())


def test_numbered_rows_are_not_taken_for_numbered_images(tmp_path):
    truth = write_scenes(tmp_path, draw=None)
    moved(tmp_path / "images", {f"{at:02d}.png": f"{at}.png" for at in range(4)})
    rows = [{"id": row, "image_id": 3 - row, "rle": run_lengths(truth[3 - row] > 0, "F")} for row in range(4)]
    write_table(tmp_path / "codes.csv", rows)
    assert np.array_equal(np.concatenate(packed(tmp_path, "codes.csv")[1]), np.greater(truth, 0))


def test_the_codes_of_a_namesake_in_another_folder_are_left_out(tmp_path):
    truth = write_scenes(tmp_path, 2, draw=None)
    (tmp_path / "images/01.png").unlink()
    names = ("train/00.png", "val/00.png")
    rows = [{"id": name, "rle": run_lengths(mask > 0, "F")} for name, mask in zip(names, truth, strict=True)]
    write_table(tmp_path / "codes.csv", rows)
    with pytest.raises(dualtrain.UserError, match=r"each may be 00\.png"):
        packed(tmp_path, "codes.csv")
    moved(tmp_path / "images", {"00.png": names[0]})
    assert np.array_equal(packed(tmp_path, "codes.csv")[1][0][0], truth[0] > 0)


def test_codes_that_excel_may_have_cut_are_mentioned(tmp_path, capsys):
    write_scenes(tmp_path, 1, draw=None, size=(160, 160))
    code = " ".join(f"{start} 1" for start in range(10_000, 20_000, 2))[:32_767]
    write_table(tmp_path / "codes.csv", [{"id": "00", "rle": code}])
    packed(tmp_path, "codes.csv", run_order="rows")
    assert "Excel" in "".join(capsys.readouterr())
