"""Grey slabs on black, of which every second carries a small red mark."""

import numpy as np
from PIL import Image

from tests.support.tables import write_table


def write_marked(folder, count, size=(96, 128), mark=8):
    """Returns the table, and the x and y of each mark's middle by its file's name."""
    (folder / "images").mkdir(parents=True)
    random, rows, places = np.random.default_rng(0), [], {}
    for index in range(count):
        pixels, name = np.zeros((*size, 3), np.uint8), f"{index:04d}.png"
        extent = np.array(size).min() * 2 // 3
        top, left = random.integers(0, np.array(size) - extent)
        pixels[top : top + extent, left : left + extent] = random.integers(100, 160, (extent, extent, 1))
        corner = np.array([top, left])
        decoy, spot = random.integers(2, extent - mark - 2, (2, 2)) + corner
        while np.abs(decoy - spot).max() < mark + 2:
            spot = random.integers(2, extent - mark - 2, 2) + corner
        # As striking as the mark, and in every image, so a map of what merely stands out would fail.
        pixels[decoy[0] : decoy[0] + mark, decoy[1] : decoy[1] + mark] = (30, 200, 230)
        if index % 2:
            y, x = spot
            pixels[y : y + mark, x : x + mark], places[name] = (230, 60, 60), (x + mark / 2, y + mark / 2)
        Image.fromarray(pixels).save(folder / "images" / name)
        rows.append({"image": name, "label": index % 2, "split": "val" if index >= count - 40 else "train"})
    write_table(folder / "marked.csv", [row for row in rows[-40:] if row["label"]])
    return write_table(folder / "labels.csv", rows), places
