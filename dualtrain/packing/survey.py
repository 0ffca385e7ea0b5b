"""What `--channels` must know of the whole source before the first image is stored: their number, and their range."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
from rich.console import Console
from rich.progress import track

from dualtrain.console import say
from dualtrain.errors import UserError
from dualtrain.images.bands import chosen_channels, is_levels
from dualtrain.images.codecs import packed_shape
from dualtrain.images.formats import SLIDE_EXTENSIONS
from dualtrain.images.instruments import MAX_CHANNELS, Bands, Pairs
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import NeedsBands, UnreadableImage
from dualtrain.packing.projection import trial_positions
from dualtrain.packing.reading import read_values
from dualtrain.packing.samples import Samples


def surveyed(samples: Samples, packing: Packing, measure: bool, workers: int) -> Packing:
    """It looks at all parts of the source, so that each `--part` gets the same answer."""
    if not packing.tiling and samples.files[0].lower().endswith(SLIDE_EXTENSIONS):
        raise UserError(f"{samples.describe(0)} is a slide. Give the scale of its tiles, as in --mpp 0.5.")
    if packing.bands is None and (packing.tiling or not _only_bands_will_do(samples, packing)):
        return packing
    bands = packing.bands or Bands()
    packing = replace(packing, bands=bands)

    def kind(index: int) -> tuple[int, bool] | None:
        with suppress(UnreadableImage, OSError):
            values = read_values(samples, index, packing, set())
            return values.shape[3], is_levels(values)
        return None

    with ThreadPoolExecutor(workers) as pool:
        found = list(filter(None, pool.map(kind, trial_positions(range(len(samples)), 1))))
        if not found:
            return packing  # Packing them says why.
        counts = [count for count, _ in found]
        count = 3 if set(counts) == {1, 3} else statistics.mode(counts)
        if not bands.chosen and count > MAX_CHANNELS:
            raise UserError(
                f"The images have {count} channels, and the limit is {MAX_CHANNELS}. Choose some with --channels, or "
                "if they are slices, add --frames."
            )
        if max(bands.chosen, default=0) > count:
            raise UserError(f"--channels names number {max(bands.chosen)}, and the images have {count}.")
        bands = replace(bands, count=None if bands.chosen else count)
        if len(bands.range) not in (0, 1, len(bands.chosen) or count):
            raise UserError(f"--range has {len(bands.range)} pairs for {len(bands.chosen) or count} channels.")
        # Each slice's own window or range would make the same tissue differ from channel to channel.
        fits = all(levels for _, levels in found) and not (bands.neighbours and packing.series)
        if measure or not (bands.range or bands.windows or fits):
            bands = replace(bands, range=_measured(samples, replace(packing, bands=bands), pool))
            say(f"Measured the range. For other shards of this kind, give {bands.options}")
    return replace(packing, bands=bands)


def _only_bands_will_do(samples: Samples, packing: Packing) -> bool:
    """As for arrays and floating-point pixels, which are no photographs."""
    for index in {0, len(samples) // 2, len(samples) - 1}:
        try:
            packed_shape(samples.path(index), packing)
        except NeedsBands:
            continue
        except (UnreadableImage, OSError):
            return False
        return False
    return True


def _measured(samples: Samples, packing: Packing, pool: ThreadPoolExecutor) -> Pairs:
    """Each channel's least and greatest finite value."""

    def ends(index: int) -> np.ndarray | None:
        assert packing.bands is not None
        with suppress(UnreadableImage, OSError):
            values = chosen_channels(read_values(samples, index, packing, set(), measuring=True), packing.bands)
            finite = [each[np.isfinite(each)] for each in np.moveaxis(values, 3, 0)]
            return np.array([[each.min(), each.max()] if each.size else [np.inf, -np.inf] for each in finite], float)
        return None

    each_file = track(
        pool.map(ends, range(len(samples))), "Measuring", len(samples), console=Console(stderr=True), transient=True
    )
    found = np.array([each for each in each_file if each is not None])
    pairs = zip(found[..., 0].min(0).tolist(), found[..., 1].max(0).tolist(), strict=True)
    return tuple(
        (low, high) if low < high else (low, low + max(1, abs(low))) if low == high else (0.0, 1.0)
        for low, high in pairs
    )
