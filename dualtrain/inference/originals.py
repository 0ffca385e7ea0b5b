"""The pictures on which a sample's heat is drawn."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from dualtrain.data.dataset import Dataset
from dualtrain.loading.decoding import decode_into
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
    by_file: dict[str, list[int]] = {}
    for image in images:
        name = dataset.image_ids[image].as_py()
        if dataset.packing.tiling:
            by_file.setdefault(name, []).append(image)
        else:
            pixels = _pixels(dataset, image)
            yield Original(name, pixels, pixels.shape[:2], [Place(slice(0, len(pixels)), slice(0, pixels.shape[1]))])
    for name, own in by_file.items():
        tiles = np.array([source.places[at] for source, at in map(dataset.locate, own) if source.places is not None])
        scale = min(1, PICTURE_SIDE / tiles[0, 3:].max())
        mosaic = Image.new("RGB", [max(1, round(side * scale)) for side in tiles[0, :2:-1].tolist()], "white")
        for image, (top, left, side) in zip(own, np.ceil(tiles[:, :3] * scale).astype(int).tolist(), strict=True):
            mosaic.paste(Image.fromarray(_pixels(dataset, image)).resize((side, side)), (left, top))
        yield Original.of_tiles(name, np.asarray(mosaic), tiles)


def _pixels(dataset: Dataset, image: int) -> np.ndarray:
    source, position = dataset.locate(image)
    size = source.shapes.sizes[position]
    decode_into(
        pixels := np.empty((*size, source.shapes.channels), f"u{source.shapes.bits // 8}"),
        source.read(position),
        size,
        1,
    )
    return pixels
