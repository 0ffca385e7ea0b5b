"""Generated images of many channels, and slides."""

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from tests.support.results import read_table
from tests.support.tables import write_table

TILE = 32
PINK, PURPLE = (215, 140, 180), (90, 40, 140)


def band_5_of_6(folder, index, random):
    pixels = random.integers(500, 3000, (6, 20, 16), dtype=np.uint16)
    pixels[4] += np.uint16(900 * (index % 2))
    tifffile.imwrite(folder / f"{index}.tif", pixels, photometric="minisblack", planarconfig="separate")


def fourth_channel(folder, index, random):
    pixels = random.integers(0, 180, (20, 16, 4), dtype=np.uint8)
    pixels[..., 3] += np.uint8(60 * (index % 2))
    Image.fromarray(pixels).save(folder / f"{index}.png")


def lowest_4_bits(folder, index, random):
    pixels = 2048 + random.integers(0, 8, (20, 16, 3), dtype=np.uint16) + np.uint16(8 * (index % 2))
    (folder / f"{index}.png").write_bytes(imagecodecs.png_encode(pixels))


HIDDEN = {each.__name__: each for each in (band_5_of_6, fourth_channel, lowest_4_bits)}


def stack_of_slices(folder, index, random):
    np.save(
        folder / f"{index}.npy",
        random.integers(0, 200, (1 + index % 11, 16, 16, 2), dtype=np.uint8) + np.uint8(50 * (index % 2)),
    )


def write_set(folder, write, count=96):
    """Returns the table. A sample's label is its number's last bit, and the last third is for validation."""
    (folder / "images").mkdir(parents=True)
    random = np.random.default_rng(0)
    for index in range(count):
        write(folder / "images", index, random)
    rows = [{"image": n, "label": n % 2, "split": "train" if n < count * 2 // 3 else "val"} for n in range(count)]
    return write_table(folder / "labels.csv", rows)


def slice_labels(index):
    """2 to 10 slices. In every other stack, a third of them are bright."""
    return [int(index % 2 and at % 3 == index // 2 % 2) for at in range(2 + index % 9)]


def write_labelled_stacks(folder):
    """As `write_set`, with a column `bright` that lists each stack's `slice_labels`."""

    def write(images, index, random):
        bright = np.array(slice_labels(index), np.uint8)[:, None, None, None] * 100
        np.save(images / f"{index}.npy", random.integers(0, 150, (len(bright), 16, 16, 2), dtype=np.uint8) + bright)

    rows = read_table(write_set(folder, write, 48))
    cells = [" ".join(map(str, slice_labels(index))) for index in range(48)]
    return write_table(folder / "labels.csv", [row | {"bright": cell} for row, cell in zip(rows, cells, strict=True)])


def tissue(random, marked=None, rows=5, columns=10):
    """So many tiles of tissue, with a tile of glass on every side. `marked` is the row and column of a darker one."""
    pixels = np.full(((rows + 2) * TILE, (columns + 2) * TILE, 3), 243, np.uint8)
    pixels[TILE:-TILE, TILE:-TILE] = PINK
    if marked:
        top, left = (TILE * (each + 1) for each in marked)
        pixels[top + 4 : top + TILE - 4, left + 4 : left + TILE - 4] = PURPLE
    return pixels - random.integers(0, 8, (*pixels.shape[:2], 1), dtype=np.uint8)


def write_slide(path, pixels, mpp=0.5, aperio=False, **options):
    """A pyramid of two levels."""
    options = {"tile": (TILE, TILE), "compression": "zlib", "photometric": "rgb", "metadata": None} | options
    scale = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"} if mpp and not aperio else {}
    described = {"description": f"Aperio Image Library v12\n|AppMag = 20|MPP = {mpp}"} if aperio else {}
    with tifffile.TiffWriter(path) as file:
        file.write(pixels, **options, **scale, **described)
        file.write(np.asarray(Image.fromarray(pixels).reduce(4)), subfiletype=int(not aperio), **options, **described)
    return path


def one_tile_of_50(folder, index, random):
    write_slide(folder / f"{index}.tif", tissue(random, marked_tile(index)))


def marked_tile(index):
    return (index % 5, index * 7 // 2 % 10) if index % 2 else None
