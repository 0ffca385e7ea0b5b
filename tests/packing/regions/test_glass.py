import numpy as np
import pytest

import dualtrain
from dualtrain.data.shards import ShardSet
from tests.support.instruments import PINK, PURPLE, TILE, write_slide

CLEAR, LAVENDER = (243, 243, 243), (215, 215, 228)
MIDDLE, MOST, ALL = np.s_[2:5, 2:6], np.s_[:7], np.s_[:]


@pytest.mark.parametrize(
    ("glass", "tissue", "where", "roughness"),
    [
        (CLEAR, LAVENDER, MOST, 0),
        (CLEAR, (238, 230, 238), MIDDLE, 0),
        (CLEAR, (220, 220, 220), MOST, 0),
        ((255, 255, 255), LAVENDER, MOST, 0),
        (CLEAR, LAVENDER, ALL, 0),
        (CLEAR, PINK, ALL, 0),
        (CLEAR, (225, 215, 205), ALL, 12),
        ((240, 225, 190), PINK, MIDDLE, 0),
        ((200, 220, 240), PINK, MOST, 0),
        ((245, 220, 232), PINK, MIDDLE, 0),
        ((228, 205, 218), PINK, MIDDLE, 0),
        ((205, 232, 210), (190, 195, 200), MOST, 0),
        ((170, 170, 165), (150, 100, 130), MIDDLE, 0),
        ((130, 130, 135), (100, 60, 100), MIDDLE, 0),
        ((170, 215, 245), (140, 120, 200), MIDDLE, 0),
        (CLEAR, (200, 175, 150), ALL, 0),
        (CLEAR, (170, 120, 80), ALL, 0),
        (CLEAR, (90, 150, 200), ALL, 0),
    ],
)
def test_all_tiles_of_tissue_and_none_of_glass_are_kept(tmp_path, glass, tissue, where, roughness):
    expected, random = np.zeros((8, 8), bool), np.random.default_rng(0)
    expected[where] = True
    colours = np.where(expected[..., None], tissue, glass)
    colours[3, 3] = PURPLE
    pixels = colours.repeat(TILE, 0).repeat(TILE, 1) + random.normal(0, 3, (8 * TILE, 8 * TILE, 3))
    assert np.array_equal(kept(tmp_path, pixels + random.normal(0, roughness, (8 * TILE, 8 * TILE, 1))), expected)


@pytest.mark.parametrize("colour", [(240, 225, 235), (200, 175, 150)], ids=["eosin", "DAB"])
def test_one_even_stain_may_fill_the_slide(tmp_path, colour):
    assert kept(tmp_path, np.random.default_rng(0).normal(colour, 3, (8 * TILE, 8 * TILE, 3))).all()


def test_white_padding_and_uneven_light_do_not_turn_glass_into_tissue(tmp_path):
    pixels = np.linspace(226, 242, 8 * TILE)[:, None, None] + np.zeros((1, 8 * TILE, 3))
    pixels[:, : 3 * TILE], pixels[TILE : 2 * TILE, 4 * TILE : 5 * TILE] = 255, PINK
    assert np.argwhere(kept(tmp_path, pixels)).tolist() == [[1, 4]]


def kept(folder, pixels):
    (folder / "in").mkdir()
    write_slide(folder / "in/a.tif", pixels.clip(0, 255).astype(np.uint8))
    places = ShardSet(dualtrain.pack(folder / "in", folder / "shards", mpp=0.5, tile_size=TILE).path).tiles.places[:]
    found = np.zeros((8, 8), bool)
    found[tuple(places[:, :2].T // TILE)] = True
    return found
