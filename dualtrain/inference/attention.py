"""The weights with which a head pools a bag, drawn over the slide or along the scan."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from dualtrain.data.views import BagFile
from dualtrain.inference.originals import Original
from dualtrain.reporting.charts import Line, line_chart
from dualtrain.reporting.heat import coloured


@dataclass(frozen=True)
class Attention:
    """One sample's."""

    sample: int
    files: list[BagFile]
    weights: np.ndarray
    """One for each image, and NaN for those that the model was not given. They sum to 1."""
    pictures: list[Image.Image]


def over_slides(slides: list[Original], weights: np.ndarray) -> Iterator[Image.Image]:
    """A picture of each slide, in which a tile's brightness is its weight, as a share of the sample's greatest."""
    shares = iter(np.nan_to_num(weights / np.nanmax(weights)))
    for slide in slides:
        heat = np.zeros(slide.pixels.shape[:2], np.float32)
        for place, share in zip(slide.places, shares, strict=False):
            spans = np.array([[each.start, each.stop] for each in place[:2]])
            edges = spans * np.divide(heat.shape, slide.size)[:, None]
            region = heat[tuple(slice(int(start), max(int(start) + 1, round(stop))) for start, stop in edges)]
            np.maximum(region, share, out=region)
        yield coloured(Image.fromarray(slide.pixels), heat)


def along_the_scan(weights: np.ndarray) -> Image.Image:
    seen = np.flatnonzero(~np.isnan(weights))
    figure = line_chart([Line((seen + 1).tolist(), weights[seen].tolist(), dotted=True)], "image", (8, 2.7))
    figure.axes[0].set_ylabel("attention", fontsize=9)
    figure.axes[0].set_ylim(0, 1.1 * weights[seen].max())
    figure.axes[0].locator_params("x", integer=True)
    figure.savefig(file := io.BytesIO(), format="png")
    return Image.open(file).convert("RGB")
