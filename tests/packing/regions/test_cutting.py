import json

import numpy as np
import pytest
import webdataset
from PIL import Image

import dualtrain
from dualtrain import Roi, UserError
from dualtrain.data.shards import ShardSet
from dualtrain.packing.regions.foreground import find_foreground
from tests.support.scans import mammogram, save_set, save_table, spotted, stored

BOX = {"boxes": "x0,y0,x1,y1", "margin": 0}


@pytest.fixture
def packed(tmp_path):
    def pack(images, columns=(), size=None, **roi):
        table = save_set(tmp_path, images, **dict(columns))
        options = {"images": tmp_path / "images", "format": "png", "size": size, "roi": Roi(**roi)}
        result = dualtrain.pack(table, tmp_path / "shards", **options)
        return stored(result.path), result

    return pack


def boxes(*rows):
    return dict(zip(("x0", "y0", "x1", "y1"), zip(*rows, strict=True), strict=True))


@pytest.mark.parametrize("white", [255, 4095, 65535])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_the_foreground_is_the_whole_breast_and_not_the_label(white, side, noise):
    pixels, breast = mammogram(side=side, white=white)
    noisy = np.minimum(pixels + np.random.default_rng(0).uniform(0, noise * white, pixels.shape), white)
    box = find_foreground(noisy.astype(pixels.dtype)).box
    assert box.cut(breast).sum() == breast.sum()
    assert box.cut(breast).size < 1.1 * breast.any(0).sum() * breast.any(1).sum()


def test_the_foreground_may_be_dark_and_fill_most_of_the_border():
    pixels = np.full((200, 200, 3), 240, np.uint8)
    pixels[:, :120] = np.random.default_rng(0).integers(0, 120, (200, 120, 3))
    assert find_foreground(pixels).box == pytest.approx((0, 0, 200, 120), abs=2)


def test_an_image_with_no_region_is_kept_whole_and_counted(packed):
    blank = np.full((50, 40), 7, np.uint8)
    (first, second), result = packed([blank, mammogram(white=255)[0]], foreground=True)
    assert np.array_equal(first, blank)
    assert second.shape[1] < 220
    assert result.kept_whole == 1


def test_the_region_is_cut_before_the_resize_and_keeps_its_depth(packed):
    pixels, _ = mammogram()
    (crop,), _ = packed([pixels], boxes((10, 200, 70, 280)), size=100, **BOX)
    assert crop.dtype == np.uint16
    assert np.array_equal(crop, pixels[200:280, 10:70])


@pytest.mark.parametrize("finds", [True, False])
@pytest.mark.parametrize("side", ["left", "right"])
def test_mirroring_puts_the_foreground_on_one_side(packed, side, finds):
    (one, other), result = packed([mammogram(side=s)[0] for s in ("left", "right")], foreground=finds, mirror=side)
    assert np.array_equal(one, other)
    middle = one[len(one) // 2]
    assert (middle[0] > middle[-1]) == (side == "left")
    assert result.kept_whole == 0


def test_boxes_are_joined_clipped_and_may_be_blank(packed):
    pixels = spotted(0, [])
    rows = ("10 50", "20 30", "20 60.5", "25 40"), (-9, 90, 300, 500), ("", "", "", ""), (500, 500, 600, 600)
    crops, result = packed([pixels] * 4, boxes(*rows), **BOX)
    for crop, expected in zip(crops, [pixels[20:40, 10:61], pixels[90:], pixels, pixels], strict=True):
        assert np.array_equal(crop, expected)
    assert result.kept_whole == 2


def test_a_box_by_width_and_height_with_a_margin(packed):
    pixels = spotted(0, [])
    (crop,), _ = packed([pixels], boxes((30, 20, 40, 10)), boxes="X0,y0,x1,y1", box_format="xywh", margin=0.1)
    assert np.array_equal(crop, pixels[16:34, 26:74])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((1, 2, "", 9), "row 2"),
        ((1, 2, "30,5", 9), "point for decimals"),
        (("1 2", 2, 30, 9), "row 2"),
        ((50, 2, 30, 9), "--box-format"),
        ((0.1, 0.2, 0.5, 0.9), "in pixels"),
    ],
)
def test_a_bad_box_is_refused_with_its_cause(packed, row, message):
    with pytest.raises(UserError, match=message):
        packed([spotted(0, [])], boxes(row), **BOX)


def test_masks_of_any_scale_and_level_mark_the_region(packed, tmp_path):
    pixels, mask = spotted(0, []), np.zeros((96, 128), np.uint8)
    mask[10:30, 40:100] = 1
    (tmp_path / "masks").mkdir()
    Image.fromarray(mask).save(tmp_path / "masks/0.png")
    Image.fromarray(255 * mask[::2, ::2]).save(tmp_path / "masks/1_mask.bmp")
    Image.fromarray(255 * mask).save(tmp_path / "masks/2.jpg", quality=90)
    Image.fromarray(0 * mask).save(tmp_path / "masks/3.png")
    crops, result = packed([pixels] * 5, masks=tmp_path / "masks", margin=0)
    for crop, expected in zip(crops, [pixels[10:30, 40:100]] * 3 + [pixels] * 2, strict=True):
        assert np.array_equal(crop, expected)
    assert result.kept_whole == 2


def test_the_transparent_part_of_a_mask_marks_nothing(packed, tmp_path):
    pixels, mask = spotted(0, []), np.zeros((96, 128, 4), np.uint8)
    mask[10:30, 40:100] = (255, 0, 0, 128)
    (tmp_path / "masks").mkdir()
    Image.fromarray(mask).save(tmp_path / "masks/0.png")
    (crop,), _ = packed([pixels], masks=tmp_path / "masks", margin=0)
    assert np.array_equal(crop, pixels[10:30, 40:100])


@pytest.mark.parametrize(("image", "mask"), [("a.png", "a_mask.png"), ("a.bmp", "a.png"), ("1.2.7", "m/1.2.7.png")])
def test_a_mask_is_found_beside_its_image_and_by_a_whole_uid(tmp_path, image, mask):
    pixels, marks = spotted(0, []), np.zeros((96, 128), np.uint8)
    marks[10:30, 40:100] = 255
    Image.fromarray(pixels).save(tmp_path / image, "PNG")
    masks = (tmp_path / mask).parent
    masks.mkdir(exist_ok=True)
    Image.fromarray(marks).save(tmp_path / mask)
    table = save_table(tmp_path / "table.csv", image=[image])
    result = dualtrain.pack(table, tmp_path / "shards", format="png", roi=Roi(masks=masks, margin=0))
    assert np.array_equal(stored(result.path)[0], pixels[10:30, 40:100])


@pytest.mark.parametrize(("name", "message"), [("0.png", "not the shape"), ("other.png", "no mask named like")])
def test_masks_that_belong_to_other_images_are_refused(packed, tmp_path, name, message):
    (tmp_path / "masks").mkdir()
    Image.new("L", (96, 128), 255).save(tmp_path / "masks" / name)
    with pytest.raises(UserError, match=message):
        packed([spotted(0, [])], masks=tmp_path / "masks")


def test_patches_are_original_pixels_round_the_largest_regions_first(packed, tmp_path):
    pixels = spotted(0, [(20, 20), (70, 100)])
    rows = ("14 92", "14 62", "26 108", "26 78"), ("", "", "", "")
    (large, small, whole), result = packed([pixels, pixels], boxes(*rows), patches=3, patch_size=32, **BOX)
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (32, 32, 3))
    for tile, centre in ((large, (70, 100)), (small, (20, 20))):
        (start,) = np.argwhere((windows == tile).all(axis=(2, 3, 4, 5)))
        assert start + 16 == pytest.approx(centre, abs=2)
    assert whole.shape == (24, 32, 3)
    assert (result.samples, result.kept_whole) == (2, 1)
    first, _ = webdataset.WebDataset(str(result.path / "shard-000000.tar"), shardshuffle=False)
    assert {"png", "1.png"} <= first.keys()
    assert json.loads(first["json"])["id"] == "0.png"


def test_foreground_patches_lie_on_the_tissue(packed):
    tiles, _ = packed([mammogram()[0]], foreground=True, patches=4, patch_size=64)
    assert [tile.shape for tile in tiles] == [(64, 64)] * 4
    assert all(tile.min() > 0 and tile.max() < 4095 for tile in tiles)
    assert tiles[0].mean() > tiles[3].mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"foreground": True, "masks": "m"}, "give one"),
        ({"boxes": "a,b"}, "four columns"),
        ({"patches": 2}, "rank the tiles"),
        ({"foreground": True, "patches": 2, "patch_size": 513}, "8 to 512"),
        ({"foreground": True, "patches": 2, "size": 64}, "no --size"),
        ({"foreground": True, "patch_size": 64}, "needs --patches"),
        ({"mirror": "up"}, "left or right"),
        ({"margin": 0.1}, "needs one of"),
        ({"boxes": "a,b,c,d"}, "no column a"),
    ],
)
def test_options_that_make_no_sense_are_refused(packed, options, message):
    with pytest.raises(UserError, match=message):
        packed([spotted(0, [])], **options)


def test_patches_come_from_every_piece_of_tissue_unless_asked(tmp_path):
    slide, pieces = np.full((300, 400, 3), 245, np.uint8), [(20, 20, 120), (200, 60, 60), (180, 300, 40)]
    for number, (top, left, side) in enumerate(pieces):
        slide[top : top + side, left : left + side] = (150 + number, 80, 160)
    table = save_set(tmp_path, [slide])
    for which, seen in ((None, {150, 151, 152}), ("largest", {150})):
        roi = dualtrain.Roi(foreground=True, patches=30, patch_size=40, pieces=which)
        out = dualtrain.pack(table, tmp_path / str(which), roi=roi, format="png").path
        assert set(np.unique(np.stack(stored(out))[..., 0])) - {245} == seen
        assert ShardSet(out).packing.roi == roi


@pytest.mark.parametrize(("side", "pieces", "kept"), [(50, None, True), (20, None, False), (50, "largest", False)])
def test_a_crop_holds_every_object_of_comparable_size(tmp_path, side, pieces, kept):
    pixels = np.zeros((128, 256), np.uint8)
    pixels[20:100, 20:100], pixels[30 : 30 + side, 170 : 170 + side] = 120, 220
    table, roi = save_set(tmp_path, [pixels]), Roi(foreground=True, pieces=pieces)
    (crop,) = stored(dualtrain.pack(table, tmp_path / "shards", roi=roi).path)
    assert (crop == 120).sum() == 80**2 and (crop == 220).sum() == kept * side**2
