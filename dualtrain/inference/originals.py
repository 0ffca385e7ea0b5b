"""The pictures on which a sample's heat is drawn."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from dualtrain.data.dataset import Dataset
from dualtrain.data.slide_tiles import SlideTiles
from dualtrain.loading.decoding import read_decoded
from dualtrain.packing.regions.maps import Place

PICTURE_SIDE = 1024


@dataclass(frozen=True)
class Original:
    name: str
    pixels: np.ndarray
    size: tuple[int, ...]
    """The height and width by which the places are measured. A slide's pixels are far fewer."""
    places: list[Place]

    @classmethod
    def of_tiles(cls, name: str, pixels: np.ndarray, tiles: np.ndarray) -> "Original":
        places = [Place(slice(top, top + side), slice(left, left + side)) for top, left, side in tiles[:, :3].tolist()]
        return cls(name, pixels, tuple(tiles[0, 3:].tolist()), places)


def stored_originals(dataset: Dataset, sample: int) -> Iterator[Original]:
    """Shards lack the originals, so each stored image stands for itself, and a slide's tiles for the slide."""
    images = (
        [sample] if dataset.views is None else [each for each in dataset.views.images[sample].tolist() if each >= 0]
    )
    for image in images:
        name, (source, position) = dataset.image_ids[image].as_py(), dataset.locate(image)
        if source.tiles:
            yield _mosaic(name, source.tiles, position)
        else:
            pixels = read_decoded(source, position)
            yield Original(name, pixels, pixels.shape[:2], [Place(slice(0, len(pixels)), slice(0, pixels.shape[1]))])


def _mosaic(name: str, tiles: SlideTiles, slide: int) -> Original:
    own = tiles.of_slide(slide)
    places = tiles.places[own]
    scale = min(1, PICTURE_SIDE / places[0, 3:].max())
    mosaic = Image.new("RGB", [max(1, round(side * scale)) for side in places[0, :2:-1].tolist()], "white")
    for tile, (top, left, side) in enumerate(np.ceil(places[:, :3] * scale).astype(int).tolist(), own.start):
        mosaic.paste(Image.fromarray(read_decoded(tiles, tile)).resize((side, side)), (left, top))
    return Original.of_tiles(name, np.asarray(mosaic), places)
