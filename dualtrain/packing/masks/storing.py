"""One image and its mask as the members of a tar: the image, then the `Layer`s.

Each layer's `place` is its `Layer`, its top and left, the full-resolution image's height and width, and then the count
of each class's pixels.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from PIL import Image

from dualtrain.data.copies import decoded
from dualtrain.images.bands import pack_bands
from dualtrain.images.codecs import PackedImage, fitted_shape, pack_pixels, packed_shape
from dualtrain.images.files import File
from dualtrain.images.header import Header
from dualtrain.images.masks import BLOCK_SIDE, Layer, Masking, encode_mask, nearest, resized_mask
from dualtrain.images.rasters import Raster, Rectangle, huge_raster, squares
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import Shape
from dualtrain.images.stacks import read_values
from dualtrain.packing.masks.source import Mask, Size

_MOST_PIXELS_WITHOUT_BLOCKS = 2048 * 2048
_OVERVIEW_BOX = 4096, 4096
_BLOCK_QUALITY = 95


def upright_size(file: File, packing: Packing) -> Size:
    """An image's size before `--size` shrinks it."""
    if raster := huge_raster(file):
        return raster.size
    if packing.bands:
        return read_values([file], packing, set()).shape[1:3]
    shape = packed_shape(file, Packing())
    return shape.height, shape.width


def as_picture(file: File, header: Header | None) -> Header | None:
    """With masks, a slide or a huge TIFF is one picture, and not a bag of tiles."""
    if header is not None and header.is_everyday:
        return header
    return Header(is_lossy=bool(header and header.is_lossy)) if huge_raster(file) else header


def overview_shape(raster: Raster, packing: Packing) -> Shape:
    return fitted_shape(Shape(*raster.size, 3, 8), Packing(packing.size or _OVERVIEW_BOX))


def overview(raster: Raster, packing: Packing) -> PackedImage:
    """What stands for a huge image wherever it is taken whole."""
    shape = overview_shape(raster, packing)
    pixels = np.empty((shape.height, shape.width, 3), np.uint8)
    scale = np.divide(raster.size, pixels.shape[:2])
    for part in squares(pixels.shape[:2], max(1, int(4 * BLOCK_SIDE / scale.max()))):
        start, stop = part[:2] * scale, np.minimum(np.add(part[:2], part[2:]) * scale, raster.size)
        corner = np.floor(start).astype(int)
        piece = Image.fromarray(
            raster.read(Rectangle(*corner.tolist(), *(np.ceil(stop) - corner).astype(int).tolist()))
        )
        box = (*(start - corner)[::-1].tolist(), *(stop - corner)[::-1].tolist())
        pixels[part.slices] = np.asarray(piece.resize((part.width, part.height), Image.Resampling.BOX, box))
    return pack_pixels(pixels, replace(packing, size=None))


def with_layers(
    image: PackedImage, huge: Raster | None, mask: Mask, packing: Packing, size: Size
) -> Iterator[PackedImage]:
    """`image` is the packed file, or the overview of a `huge` one. `size` is the file's own."""
    masking, stored = packing.masking, (image.shape.height, image.shape.width)
    assert masking is not None
    yield image
    if huge is None or packing.size:
        whole = resized_mask(mask(Rectangle(0, 0, *size)), stored) if huge is None else _shrunk(mask, size, stored)
        yield _mask_layer(Layer.MASK, whole, (0, 0), stored, masking)
        if stored[0] * stored[1] <= _MOST_PIXELS_WITHOUT_BLOCKS:
            return
        raster, mask = Raster.of(decoded(image.data)), lambda rectangle: whole[(slice(None), *rectangle.slices)]
    else:
        raster = huge
        yield _mask_layer(Layer.MASK, _shrunk(mask, size, stored), (0, 0), size, masking)
    plain = replace(packing, size=None, format="jpeg" if image.extension == "jpg" else "png", quality=_BLOCK_QUALITY)
    for square in squares(raster.size, BLOCK_SIDE):
        pixels = raster.read(square)
        block = pack_bands(pixels, replace(packing, size=None)) if packing.bands else pack_pixels(_plane(pixels), plain)
        place = (Layer.IMAGE_BLOCK.value, *square[:2], *raster.size, *[0] * len(masking.classes))
        yield replace(block, levels=None, place=place)
        yield _mask_layer(Layer.MASK_BLOCK, mask(square), square[:2], raster.size, masking)


def _plane(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def _shrunk(mask: Mask, size: Size, smaller: Size) -> np.ndarray:
    rows, columns = (nearest(*sides) for sides in zip(smaller, size, strict=True))
    pieces = []
    for square in squares(size, 4 * BLOCK_SIDE):
        down, across = (
            each[(each >= at.start) & (each < at.stop)] - at.start
            for each, at in zip((rows, columns), square.slices, strict=True)
        )
        pieces.append((square.top, mask(square)[:, down][:, :, across]))
    return np.block([[piece for top, piece in pieces if top == row] for row in sorted({top for top, _ in pieces})])


def _mask_layer(layer: Layer, mask: np.ndarray, corner: tuple[int, ...], size: Size, masking: Masking) -> PackedImage:
    place = (layer.value, *corner, *size, *masking.counts(mask).tolist())
    return PackedImage(encode_mask(mask), "png", Shape(mask.shape[1], mask.shape[2], 1, 8), place=place)
