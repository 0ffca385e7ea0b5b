"""Choosing how a source is packed, so that nothing of it is lost. The choices are plain values of its `Packing`.

The survey looks at the whole source, so that each `--part` makes the same choices.
"""

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from rich.console import Console
from rich.progress import track

from dualtrain.console import say
from dualtrain.errors import UserError
from dualtrain.images.bands import chosen_channels, is_levels
from dualtrain.images.dropped import Dropped
from dualtrain.images.files import File
from dualtrain.images.formats import JPEG_EXTENSIONS, SCANNERS_EXTENSIONS, SLIDE_EXTENSIONS
from dualtrain.images.header import PHOTOGRAPH, Header
from dualtrain.images.instruments import MAX_CHANNELS, Bands, Pairs
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UnreadableImage
from dualtrain.images.stacks import read_header, read_values

_TRIALS = 16
_HEADER_THREADS = 8  # Headers cost latency rather than CPU, above all on mounted drives.
_HOUNSFIELD = ((-32768.0, 32767.0),)
"""Each level is one unit, in any data set."""
_FILL_VALUE = 1e36
"""From here on, a float marks a missing value, even in a file that does not declare so."""
_ROUND_FILLS = (999, 999.9, 999.99, 8888, 9999, 9999.9, 9999.99, 99999, 999999, 9999999)
_USUAL_FILLS = frozenset(
    float(kind(sign * value))
    for value in (*_ROUND_FILLS, 32767, 32768, 2**31, *(10.0**power for power in range(9, 36)))
    for sign in (-1, 1)
    for kind in (np.float32, np.float64)
)
"""Floats that mark a missing value if they lie far from all the others."""
_FILL_GAP = 4
"""How far, in spans of the others."""
_MOSTLY = 0.9
_MORE_THAN_ODD = 0.25
_SENSOR_LEVELS = 4096
"""A file of 16 bits that stays below it holds a sensor's counts, and would be nearly black as a picture."""


class Source(Protocol):
    def __len__(self) -> int: ...

    def paths(self, index: int) -> list[File]: ...

    def describe(self, index: int) -> str: ...


@dataclass(frozen=True)
class Wishes:
    """What the user asked for, where a `Packing` can't tell it from an option that was left out."""

    pictures: bool = False
    """`--channels rgb`"""
    first_frame: bool = False
    """`--no-frames`"""
    measured_range: bool = False
    """`--range auto`"""


def header_of(file: File) -> Header | None:
    """A file's header, or None for an unreadable file, which is named when it is packed."""
    with suppress(UnreadableImage, OSError):
        return read_header(file)
    return None


def read_headers(names: Sequence[str], file_at: Callable[[int], File]) -> list[Header | None]:
    """JPEGs and scanners' slides are known by their names, and are not opened, unless the first JPEG is deep."""
    first = next((index for index, name in enumerate(names) if name.lower().endswith(JPEG_EXTENSIONS)), None)
    deep_jpegs = first is not None and (header_of(file_at(first)) or PHOTOGRAPH).bits > 8
    headers: list[Header | None] = [PHOTOGRAPH] * len(names)
    unknown = []
    for index, name in enumerate(map(str.lower, names)):
        if name.endswith(SCANNERS_EXTENSIONS):
            headers[index] = Header(is_lossy=True, is_slide=True)
        elif deep_jpegs or not name.endswith(JPEG_EXTENSIONS):
            unknown.append(index)
    kinds: dict[Header | None, Header | None] = {}  # Most are equal, and need not each take memory.
    with ThreadPoolExecutor(_HEADER_THREADS) as pool:
        for start in range(0, len(unknown), 1024):
            some = unknown[start : start + 1024]
            for index, header in zip(some, pool.map(lambda at: header_of(file_at(at)), some), strict=True):
                if header and names[index].lower().endswith(SLIDE_EXTENSIONS):
                    header = replace(header, is_slide=True)
                headers[index] = kinds.setdefault(header, header)
    return headers


def surveyed(
    source: Source, headers: Sequence[Header | None], packing: Packing, wishes: Wishes, workers: int
) -> Packing:
    """`packing` with all that the options leave open filled in. Raises UserError where the files are ambiguous."""
    survey = _Survey(source, {index: each for index, each in enumerate(headers) if each}, wishes)
    packing = replace(packing, lossless=packing.format is None and survey.is_lossless(packing))
    if packing.tiling:
        return packing
    packing = replace(packing, photographs=packing.lossless and survey.are_photographs())
    survey.refuse(
        lambda each: each.is_slide, "is a slide", "Give the scale of its tiles to `dualtrain pack`, as in --mpp 0.5."
    )
    packing = survey.with_bands(survey.with_frames(packing))
    if packing.frames and not packing.bands:
        packing = replace(packing, display_levels=any(each and each.needs_display_levels for each in headers))
    refuses: list[Dropped] = [] if wishes.first_frame else ["frames", "pages"]
    if not (packing.bands or wishes.pictures):
        refuses += ["channels"] if packing.is_shallow or survey.has_odd_deep_colour else ["channels", "colour"]
    packing = replace(packing, refuses=tuple(refuses))
    if packing.bands:
        packing = replace(packing, lossless=False, photographs=False)
    with ThreadPoolExecutor(workers) as pool:
        return survey.with_range(packing, pool) if packing.bands else packing


class _Survey:
    def __init__(self, source: Source, headers: dict[int, Header], wishes: Wishes) -> None:
        self._source, self._headers, self._wishes = source, headers, wishes
        self._lossy = len(self._where(lambda each: each.is_lossy and each.is_everyday and each.bits == 8))
        self.has_odd_deep_colour = False
        """Whether `with_bands` took a few files of 16-bit colour for photographs, as the others are."""

    def is_lossless(self, packing: Packing) -> bool:
        """The odd PNG or GIF among photographs is a photograph."""
        if packing.tiling:
            return bool(self._where(lambda each: not each.is_lossy))
        exact = self._where(lambda each: not each.is_lossy)
        return bool(self._where(lambda each: not each.is_everyday)) or 2 * len(exact) >= max(1, len(self._headers))

    def refuse(self, test: Callable[[Header], object], fault: str, remedy: str) -> None:
        if found := self._where(test):
            more = f" So it is with {len(found) - 1:,} more of the {len(self._source):,} files." * (len(found) > 1)
            raise UserError(f"{self._source.describe(found[0])} {fault}.{more} {remedy}")

    def with_frames(self, packing: Packing) -> Packing:
        if self._wishes.first_frame:
            self._take_planes_for_frames()
            return packing
        self.refuse(
            lambda each: each.has_other_pages,
            "holds several images of different sizes or types",
            "Save each as a file of its own, or keep only the first with `dualtrain pack --no-frames`.",
        )
        if not packing.frames:
            stacks = self._where(lambda each: each.frames > 1 and not each.is_everyday)
            if stacks and self.are_photographs():
                self.refuse(
                    lambda each: each.frames > 1 and not each.is_everyday,
                    "has several frames, and most of the other files are photographs",
                    "Move it away, or give `dualtrain pack` --frames to keep them all, or --no-frames for the first.",
                )
            planes_are_frames = packing.bands is None and self._planes_are_frames()
            if not (stacks or planes_are_frames or self._is_usual(self._where(lambda each: each.frames > 1))):
                return packing
            if packing.roi and packing.roi.patches:
                raise UserError(
                    "The files have several frames, and --patches cuts one image. Drop it, or add --no-frames."
                )
        self._take_planes_for_frames()
        return replace(packing, frames=True)

    def _take_planes_for_frames(self) -> None:
        self._headers = {index: each.as_frames() for index, each in self._headers.items()}

    def with_bands(self, packing: Packing) -> Packing:
        if packing.bands or self._wishes.pictures:
            return packing
        scans = [each for each in self._headers.values() if each.is_quantitative]
        shown_alike = len({each.window for each in scans}) == 1 and scans[0].window is not None
        must_be_pictures = packing.format == "jpeg" or bool(packing.roi and packing.roi.run)

        def holds_data(header: Header) -> bool:
            if packing.is_shallow or (header.is_everyday and not deep_is_usual):
                header = replace(header, bits=8)
            if (packing.is_shallow or must_be_pictures) and shown_alike:
                header = replace(header, is_quantitative=False)
            return not header.is_picture

        deep = self._where(lambda each: each.has_deep_colour)
        deep_is_usual = self._is_usual(deep) or len(deep) > max(2, self._lossy, _MORE_THAN_ODD * len(self._headers))
        data, keeps_alpha = self._where(holds_data), self._alpha_is_data(packing)
        if not (data or keeps_alpha):
            return packing
        if not keeps_alpha and self._are_odd_photographs(data, packing):
            self.has_odd_deep_colour = any(self._headers[index].has_deep_colour for index in data)
            return packing
        as_pictures = "or store them as they are shown with --channels rgb"
        if scans and not shown_alike and (packing.is_shallow or must_be_pictures):
            self.refuse(
                lambda each: each.is_quantitative,
                "is a slice of a scan, and the slices share no window that would fit them into 8 bits",
                f"Choose one, as in --windows soft --bits 8 without --format jpeg, {as_pictures}.",
            )
        if must_be_pictures:
            option = "--format jpeg" if packing.format == "jpeg" else "--roi-run"
            fault = f"holds channels or values that {option} would lose"
            self.refuse(holds_data if data else lambda each: each.has_alpha, fault, f"Drop {option}, {as_pictures}.")
        if self.are_photographs() or (scans and not self._is_usual(data)):
            if all(not self._headers[index].has_fixed_range for index in data):
                return packing  # They can't be shown as pictures, and are listed as unreadable.
            self.refuse(
                holds_data,
                "holds bands, 16-bit colour or measured values, and most of the other files are pictures",
                f"Move it away, or have `dualtrain pack` store all files as data with --channels all, {as_pictures}.",
            )
        return replace(packing, bands=self._all_channels(keeps_alpha))

    def _are_odd_photographs(self, found: list[int], packing: Packing) -> bool:
        """Whether these few files differ from the pictures around them only by padding, or by an editor's 16 bits."""
        count, deep = len(self._headers), [index for index in found if self._headers[index].bits > 8]
        everyday = len(self._where(lambda each: each.is_everyday and each.bits == 8))
        if self._is_usual(found) or (deep and (len(deep) > max(2, count / 10) or 2 * everyday <= count)):
            return False

        def is_photograph(index: int) -> bool:
            header = self._headers[index]
            plain = replace(header, channels=3, has_further_channels=False) if header.has_spare_sample else header
            if (
                header.frames > 1
                or not replace(plain, bits=8).is_picture
                or (header.has_spare_sample and packing.frames)
            ):
                return False
            try:
                image = read_values(self._source.paths(index), Packing(bands=Bands()), set())[0]
            except (UnreadableImage, OSError):
                return True  # It is named when it is packed.
            if header.has_spare_sample and np.ptp(image[..., 3:]):
                return False
            return header.bits == 8 or bool(image[..., : plain.channels].max() >= _SENSOR_LEVELS)

        return all(map(is_photograph, found))

    def _all_channels(self, keeps_alpha: bool) -> Bands:
        def count(header: Header) -> int:
            return header.channels + (keeps_alpha and (header.has_alpha or header.channels in (1, 3)))

        counts = list(map(count, self._headers.values()))
        usual = _usual_count(counts, counts, keeps_alpha)
        self.refuse(
            lambda each: count(each) > usual,
            f"has more channels than the {usual} of most files",
            "Move it away, or give `dualtrain pack` the --channels to keep, or --frames if they are slices.",
        )
        if not keeps_alpha:
            return Bands(alpha="mask")
        # An instrument's fourth band can't be made up for a file that lacks it.
        is_optional = self._where(lambda each: each.is_everyday or each.channels + each.has_alpha < usual)
        return Bands(alpha="channel" if is_optional else None)

    def with_range(self, packing: Packing, pool: ThreadPoolExecutor) -> Packing:
        """Add the number of channels, and the values that become the lowest and the highest level."""
        assert packing.bands is not None
        rescales = {each.rescale for each in self._headers.values()}
        bands = replace(packing.bands, rescaled=any(rescales))
        packing = replace(packing, bands=bands)

        def kind(index: int) -> tuple[int, np.dtype] | None:
            with suppress(UnreadableImage, OSError):
                values = read_values(self._source.paths(index), packing, set())
                return values.shape[3], values.dtype
            return None

        # One file of each kind of header is tried too, since a single one of floats needs a range.
        kinds = {(each.has_fixed_range, each.bits, each.channels): index for index, each in self._headers.items()}
        trials = list(filter(None, pool.map(kind, _spread(list(self._headers)))))
        if not trials:
            return packing  # Packing them says why.
        found = trials + list(filter(None, pool.map(kind, _spread(list(kinds.values())))))
        count = _usual_count([each for each, _ in trials], [each for each, _ in found], bands.alpha == "channel")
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
        # Each slice's own window or range would make the same tissue differ from slice to slice.
        scans = self._where(lambda each: each.is_quantitative) or (bands.neighbours and packing.series)
        fits = all(is_levels(np.empty(0, dtype)) for _, dtype in found) and not (scans or bands.rescaled)
        if self._wishes.measured_range or not (bands.range or bands.windows or fits):
            exact = None if self._wishes.measured_range or packing.is_shallow else self._exact_range(bands)
            bands = replace(bands, range=exact or self._measured(replace(packing, bands=bands), pool))
            if not exact:
                say(f"Measured the range. For other shards of this kind, give {bands.options}")
        return replace(packing, bands=bands)

    def _where(self, test: Callable[[Header], object]) -> list[int]:
        return [index for index, each in self._headers.items() if test(each)]

    def _is_usual(self, found: list[int]) -> bool:
        return len(found) > self._lossy and 2 * len(found) >= len(self._headers)

    def are_photographs(self) -> bool:
        return 2 * self._lossy > len(self._headers)

    def _planes_are_frames(self) -> bool:
        """Channels are few, and each file has as many."""
        if self.are_photographs() or not self._where(lambda each: each.has_unnamed_planes and each.channels > 1):
            return False
        counts = [each.channels for each in self._headers.values()]
        usual = statistics.mode(counts)
        return self._wishes.pictures or usual > MAX_CHANNELS or counts.count(usual) < _MOSTLY * len(counts)

    def _alpha_is_data(self, packing: Packing) -> bool:
        """Programs tag any second or fourth channel as alpha, so its values must tell."""
        found = self._where(lambda each: each.has_alpha)
        is_usual, everyday = self._is_usual(found), self._where(lambda each: each.is_everyday)
        if not is_usual and (self._lossy or 2 * len(everyday) > len(self._headers)):
            return False
        # The user has called them photographs, or the JPEGs beside them show that they are.
        if packing.format == "jpeg" or self._lossy > _MORE_THAN_ODD * len(self._headers) or not is_usual:
            found = [index for index in found if not self._headers[index].is_everyday]
        votes = []
        for index in _spread(found):
            with suppress(UnreadableImage, OSError):
                image = read_values(self._source.paths(index), Packing(bands=Bands()), set())[0]
                is_everyday = self._headers[index].is_everyday
                is_band = is_usual and not is_everyday and _is_like_a_band(image)
                votes.append(is_band or _is_no_opacity(image, is_everyday))
        return 2 * sum(votes) >= max(1, len(votes))

    def _exact_range(self, bands: Bands) -> Pairs | None:
        """A range under which each level is one stored unit. It needs no pass over the pixels."""
        headers = set(self._headers.values())
        # A study's dose report or screenshot fits into that range too.
        scans = [each for each in headers if each.bits > 8 or not each.is_picture]
        if scans and all(each.has_whole_hounsfield_units for each in scans):
            return _HOUNSFIELD
        rescale = next(iter(headers)).rescale
        alike = all(
            each.has_fixed_range and (each.rescale, each.channels) == (rescale, bands.count) for each in headers
        )
        if alike and len(rescale) == bands.count and all(scale > 0 for scale, _ in rescale):
            return tuple((offset, offset + 65535 * scale) for scale, offset in rescale)
        return None

    def _measured(self, packing: Packing, pool: ThreadPoolExecutor) -> Pairs:
        """Each channel's least and greatest valid value."""

        def ends(index: int) -> np.ndarray | None:
            assert packing.bands is not None
            with suppress(UnreadableImage, OSError):
                values = read_values(self._source.paths(index), packing, set(), measuring=True)
                planes = np.moveaxis(chosen_channels(values, packing.bands), 3, 0)
                valid = [each[np.abs(each) < np.float64(_FILL_VALUE)] for each in planes]
                return np.array(list(map(_ends, valid)), float)
            return None

        count = len(self._source)
        each_file = track(
            pool.map(ends, range(count)), "Measuring", count, console=Console(stderr=True), transient=True
        )
        found = np.array([each for each in each_file if each is not None])
        pairs = map(_range_without_fills, np.moveaxis(found, 1, 0))
        return tuple(
            (low, high) if low < high else (low, low + max(1, abs(low))) if low == high else (0.0, 1.0)
            for low, high in pairs
        )


def _ends(values: np.ndarray) -> list[float]:
    """Find the least and the greatest value, and then the same without the usual fill values."""

    def of(each: np.ndarray) -> list[float]:
        return [float(each.min()), float(each.max())] if each.size else [np.inf, -np.inf]

    outer = inner = of(values)
    while values.dtype.kind == "f" and (fills := _USUAL_FILLS.intersection(inner)):
        values = values[~np.isin(values, list(fills))]
        inner = of(values)
    return outer + inner


def _range_without_fills(ends: np.ndarray) -> tuple[float, float]:
    """Join one channel's `_ends` of all files."""
    (least, low), (greatest, high) = ends[:, ::2].min(0).tolist(), ends[:, 1::2].max(0).tolist()
    if low >= high:
        return least, greatest
    gap = _FILL_GAP * (high - low)
    near = ends[(ends >= low - gap) & (ends <= high + gap)]
    return float(near.min()), float(near.max())


def _spread(indexes: list[int]) -> list[int]:
    """A few from all over the source, which is often sorted by site or class."""
    count = min(len(indexes), _TRIALS)
    return [indexes[(2 * trial + 1) * len(indexes) // (2 * count)] for trial in range(count)]


def _usual_count(counts: list[int], seen: list[int], with_alpha: bool) -> int:
    """The most common of `counts`. Grey images go with RGB ones, if any were `seen`."""
    usual = max(statistics.multimode(counts))
    return usual + 2 if usual == 1 + with_alpha and usual + 2 in seen else usual


def _is_no_opacity(image: np.ndarray, hidden_counts: bool) -> bool:
    """Transparency is mostly all or nothing. With `hidden_counts`, it also has no picture beneath it."""
    alpha = image[..., -1]
    top = alpha.max()
    if not is_levels(image) or top not in (255, np.iinfo(image.dtype).max):  # GDAL's masks of 16 bits may end at 255.
        return True
    if np.count_nonzero(alpha == top) <= np.count_nonzero((alpha > 0) & (alpha < top)):
        return True
    return hidden_counts and _hides_a_picture(image)


def _is_like_a_band(image: np.ndarray) -> bool:
    """A band may be saturated or dark nearly all over. A mask has shades only at its edges, and hides little."""
    alpha = image[..., -1]
    shaded = (alpha > 0) & (alpha < alpha.max())
    inside = shaded[:-2, 1:-1] & shaded[2:, 1:-1] & shaded[1:-1, :-2] & shaded[1:-1, 2:]
    has_shades = np.count_nonzero(inside) > (1 - _MOSTLY) / 2 * alpha.size
    hides_most = np.count_nonzero(alpha) < (1 - _MOSTLY) * alpha.size
    return bool(has_shades or (hides_most and _hides_a_picture(image)))


def _hides_a_picture(image: np.ndarray) -> bool:
    hidden = image[image[..., -1] == 0][:, :-1]
    return len(hidden) > 0 and bool((hidden != np.median(hidden, 0)).any(1).mean() > 0.5)
