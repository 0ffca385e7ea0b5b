"""A slide's tiles that hold tissue. They are found on a small level, and only they are read."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from dualtrain.images.codecs import PackedImage, encoded
from dualtrain.images.dropped import Dropped
from dualtrain.images.files import File
from dualtrain.images.instruments import Tiling
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import Shape, UnreadableImage
from dualtrain.images.slides import Slide, open_slide
from dualtrain.images.survey import read_headers
from dualtrain.packing.regions.glass import find_tissue
from dualtrain.packing.regions.maps import averaged

_CELLS_A_TILE, _LARGEST_MAP, _BLOCK = 4, 3072, 2048
_SAME_SCALE = 1.03
"""A level this near the wanted scale is taken as it is. Scanners give 0.499 for 0.5."""
_LEAST_TISSUE = 0.1
_TILES_A_TASK, _CLOSE_UP = 8, 16


def slide_of(file: File) -> closing[Slide]:
    if not isinstance(file, Path):
        raise UnreadableImage("a slide is read from its own file on a disk, and not from an archive or from memory")
    return closing(open_slide(file))


def tiles(file: File, packing: Packing, workers: int, dropped: set[Dropped]) -> Iterator[PackedImage]:
    """Row by row."""
    assert packing.tiling is not None
    size = packing.tiling.size
    (header,) = read_headers([file.name], lambda _: file) if packing.lossless else [None]
    encoding = replace(packing, format="png") if header and not header.is_lossy else packing
    with slide_of(file) as slide, ThreadPoolExecutor(workers) as pool:
        level, side = _level_for(slide, packing.tiling, dropped)
        scale, corners = _scale(slide, level), _corners(slide, level, side)
        if not len(corners):
            raise UnreadableImage("no tissue was found on it")
        if len(corners) > packing.tiling.most:
            dropped.add("tiles")
            corners = corners[np.linspace(0, len(corners) - 1, packing.tiling.most).round().astype(int)]

        def cut(some: list[list[int]]) -> list[PackedImage]:
            made = []
            for top, left in some:
                try:
                    pixels = slide.read(level, top, left, side, side)
                except UnreadableImage:
                    dropped.add("damage")
                    continue
                if side != size:
                    pixels = np.asarray(Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC))
                place = (*(round(each * scale) for each in (top, left, side)), *slide.sizes[0])
                made.append(replace(encoded(pixels, Shape(size, size, 3, 8), encoding), place=place))
            return made

        pending: deque[Future[list[PackedImage]]] = deque()
        for start in range(0, len(corners), _TILES_A_TASK):
            pending.append(pool.submit(cut, corners[start : start + _TILES_A_TASK].tolist()))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for work in pending:
            yield from work.result()


def overview(slide: Slide, side: float) -> np.ndarray:
    """The whole slide with about this longer side, made a block at a time from the smallest level that will do."""
    level = max((at for at, size in enumerate(slide.sizes) if max(size) >= 0.7 * side), default=0)
    (height, width), step = slide.sizes[level], max(1, round(max(slide.sizes[level]) / side))
    block = step * 2 ** max(0, int(math.log2(_BLOCK / step)))

    def reduced(top: int, left: int, span: int) -> np.ndarray:
        """Damage is narrowed down, and shown as grey. That counts as tissue, so the tiles there are still tried."""
        rows, columns = min(span, height - top), min(span, width - left)
        try:
            return np.asarray(Image.fromarray(slide.read(level, top, left, rows, columns)).reduce(step))
        except UnreadableImage:
            if span <= max(step, 32, max(height, width) / 64):
                return np.full((-(-rows // step), -(-columns // step), 3), 128, np.uint8)
        return joined(range(top, top + rows, span // 2), range(left, left + columns, span // 2))

    def joined(tops: range, lefts: range) -> np.ndarray:
        return np.vstack([np.hstack([reduced(top, left, tops.step) for left in lefts]) for top in tops])

    return joined(range(0, height, block), range(0, width, block))


def _scale(slide: Slide, level: int) -> float:
    return float(np.mean(np.divide(slide.sizes[0], slide.sizes[level])))


def _level_for(slide: Slide, tiling: Tiling, dropped: set[Dropped]) -> tuple[int, int]:
    """The coarsest that is fine enough, and a tile's side there."""
    if (mpp := slide.mpp or tiling.assumed_mpp) is None:
        raise UnreadableImage("it does not give its micrometres per pixel; give them with --assumed-mpp")
    ratios = [tiling.mpp / mpp / _scale(slide, level) for level in range(len(slide.sizes))]
    if ratios[0] * _SAME_SCALE < 1:
        dropped.add("scale")
    level = max((at for at, ratio in enumerate(ratios) if ratio * _SAME_SCALE >= 1), default=0)
    near = 1 / _SAME_SCALE <= ratios[level] <= _SAME_SCALE
    return level, tiling.size if near else max(1, round(tiling.size * ratios[level]))


def _corners(slide: Slide, level: int, side: int) -> np.ndarray:
    grid = [math.ceil(extent / side) for extent in slide.sizes[level]]

    def close_up(down: float, across: float) -> np.ndarray | None:
        (height, width), span = slide.sizes[level], min(_CLOSE_UP, *slide.sizes[level])
        top, left = (
            int(np.clip(at - span / 2, 0, end - span)) for at, end in ((down * height, height), (across * width, width))
        )
        with suppress(UnreadableImage):
            return slide.read(level, top, left, span, span)
        return None

    tissue = find_tissue(overview(slide, min(_LARGEST_MAP, max(256, _CELLS_A_TILE * max(grid)))), close_up)
    # The last tiles reach beyond the slide.
    beyond = [
        round(cells * (count * side / extent - 1))
        for cells, count, extent in zip(tissue.shape, grid, slide.sizes[level], strict=True)
    ]
    shares = averaged(np.pad(tissue, [(0, each) for each in beyond]), *grid)
    return np.argwhere(shares >= min(_LEAST_TISSUE, shares.max() or 1)) * side
