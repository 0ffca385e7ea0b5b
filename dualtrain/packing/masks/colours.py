"""Which grey levels or colours of mask files stand for classes, and which are only a soft edge or JPEG's noise.

A value is a grey level from 0 to 65,535, or COLOUR plus 0xRRGGBB.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from dualtrain.errors import UserError, quoted
from dualtrain.images.masks import BACKGROUND, IGNORE, Masking
from dualtrain.images.rasters import Rectangle
from dualtrain.packing.masks.source import FOREGROUND, Size

COLOUR = 1 << 24
_WHITE, _ANY = 255, -1
_MATPLOTLIB_ZERO = COLOUR | 0x440154
"""The purple in which `plt.imsave` paints a mask's zeros."""
_LARGEST_INDEX = 100
"""Grey levels up to here, with or without 255, are the numbers of classes."""
_NEAR = 48
"""In the channel that differs most. A value this close to a class's is that class under JPEG."""
_DARKEST_WHITE = 0.8
"""A colour counts as white if each of its channels has more than this share of the highest level."""
_MOST_CLASSES = 200
_MOST_BLENDED = 32
"""With more classes than this, nearly any colour is a blend of two."""
_BACKGROUND_BORDER = 2 / 3
"""A colour along more than this share of the masks' borders looks like their background.

Tiles of land and water are white along about half of them. Either colour may then be the background.
"""


@dataclass(frozen=True)
class Tally:
    """The values of one mask file, or of a rectangle of a large one."""

    pixels: Counter[int]
    flat: Counter[int]
    """The pixels that equal their neighbours to the right and below. A soft edge has few."""
    border: Counter[int]
    """The pixels of the mask's outermost rows and columns."""
    lossy: bool

    @classmethod
    def of(cls, values: np.ndarray, lossy: bool, rectangle: Rectangle, size: Size) -> "Tally":
        inner = values[:-1, :-1]
        flat = inner[(inner == values[1:, :-1]) & (inner == values[:-1, 1:])]
        rows = [row - rectangle.top for row in (0, size[0] - 1) if 0 <= row - rectangle.top < rectangle.height]
        columns = [each - rectangle.left for each in (0, size[1] - 1) if 0 <= each - rectangle.left < rectangle.width]
        border = np.concatenate([values[rows], values[:, columns]], axis=None)
        return cls(_counted(values), _counted(flat), _counted(border), lossy)


@dataclass(frozen=True)
class Legend:
    classes: dict[int, str]
    """By value. `ignore` is a name too, and _ANY stands for all other values."""
    border: Counter[int]
    """The values along all masks' borders."""
    snaps: bool = False
    """Whether any other value counts as the nearest of these."""

    @property
    def masking(self) -> Masking:
        firsts = {name: value for value, name in reversed(self.classes.items())}
        names = [name for name in dict.fromkeys(self.classes.values()) if name != "ignore"]
        names.sort(key=lambda name: name != BACKGROUND)
        return Masking(tuple(names), values=tuple(text_of(_WHITE if firsts[n] == _ANY else firsts[n]) for n in names))

    def apply(self, values: np.ndarray) -> np.ndarray:
        """uint8: each pixel's class."""
        places = {name: place for place, name in enumerate(self.masking.classes)} | {"ignore": IGNORE}
        present, known = np.array(list(_counted(values))), np.array([each for each in self.classes if each != _ANY])
        meant = known[_distances(present, known).argmin(1)] if self.snaps else present
        table = [places[self.classes.get(value) or self.classes[_ANY]] for value in meant.tolist()]
        return np.array(table, np.uint8)[present.searchsorted(values)]


def as_values(pixels: np.ndarray) -> np.ndarray:
    """From [height, width, 1 or 3]. A grey colour is its grey level."""
    if pixels.shape[2] == 1:
        return pixels[..., 0].astype(np.int32)
    red, green, blue = np.moveaxis(pixels.astype(np.int32), 2, 0)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def text_of(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def parse_classes(text: str) -> dict[int, str]:
    """`--mask-classes`, as in `1=vessel,#ff0000=lesion,255=ignore`."""
    classes: dict[int, str] = {}
    for entry in text.split(","):
        if not (parts := re.fullmatch(r"\s*(\*|\d{1,5}|#[0-9a-fA-F]{6})\s*=\s*(\S.*?)\s*", entry)):
            raise UserError(f"--mask-classes: {entry!r} is not VALUE=NAME, as in 1=vessel,#ff0000=lesion,255=ignore.")
        key = parts[1]
        colour = np.frombuffer(bytes.fromhex(key[1:]), np.uint8).reshape(1, 1, 3) if key[0] == "#" else None
        value = _ANY if key == "*" else int(key) if colour is None else int(as_values(colour)[0, 0])
        if classes.setdefault(value, parts[2]) != parts[2]:
            raise UserError(f"--mask-classes gives {key} two names.")
    if set(classes.values()) <= {BACKGROUND, "ignore"}:
        raise UserError(
            f"--mask-classes names nothing to find. For black objects on white, give '0={FOREGROUND},255={BACKGROUND}'."
        )
    return classes


def settle(tallies: Iterable[Tally], given: dict[int, str] | None, where: object) -> Legend:
    """Find the classes in all masks' values, or check the `given` ones against them."""
    pixels, flat, border = Counter[int](), Counter[int](), Counter[int]()
    lossy = mixes_1_and_255 = False
    for tally in tallies:
        pixels.update(tally.pixels)
        flat.update(tally.flat)
        border.update(tally.border)
        lossy, mixes_1_and_255 = lossy or tally.lossy, mixes_1_and_255 or {1, _WHITE} <= tally.pixels.keys()
    white = _white_surround(border)
    given = given and _with_background(given, pixels, white, where)
    if given and _ANY in given and not lossy:
        return Legend(given, border)
    are_indices = all(value <= _LARGEST_INDEX or value == _WHITE for value in pixels)
    if white is not None and (len(pixels) == 2 or not any(0 < value <= _NEAR for value in pixels)):
        are_indices = False  # Dark greys on white. Class numbers would be several, and begin lower.
    if lossy and max(pixels) < _NEAR:
        raise UserError(f"The masks in {where} are JPEGs of small numbers, which JPEG has blurred. Save them as PNG.")
    solid = _solid(pixels, flat, lossy)
    are_indices = not lossy and (are_indices or (max(pixels) <= _WHITE and 2 * len(solid) > _LARGEST_INDEX))
    if are_indices or (len(pixels) <= 3 and not lossy):
        solid = sorted(pixels)
    snaps = len(solid) < len(pixels)
    others = np.array(list(pixels.keys() - set(solid)), int)
    far = (
        sum(pixels[each] for each in others[_distances(others, np.array(solid)).min(1) > _NEAR].tolist())
        if solid
        else 0
    )
    if not solid or len(solid) > _MOST_CLASSES or far > 0.1 * pixels.total():
        raise UserError(
            f"The files in {where} hold {len(pixels):,} values, and don't look like masks of classes. If each object "
            "has a number of its own, give --mask-classes '*=object'."
        )
    if snaps and _ANY not in (given or {}) and (stray := _stray(pixels, [*solid, *(given or {})])) is not None:
        raise UserError(
            f"The masks in {where} hold {quoted(map(text_of, solid))}, and specks of other colours, such as "
            f"{text_of(stray)}. Name every class's colour in --mask-classes, as in '{text_of(stray)}=lesion'."
            + (" If JPEG made the specks, save the masks anew as PNG." if lossy else "")
        )
    if given:
        named = {value: name for value, name in given.items() if value != _ANY}
        reach = _distances(np.array(solid), np.array(list(named))).min(1)
        unnamed = np.array(solid)[reach > (_NEAR if lossy else 0)].tolist()
        if _ANY in given:
            named |= dict.fromkeys(unnamed if _WHITE in named else [_WHITE], given[_ANY])
        elif unnamed:
            raise UserError(
                f"The masks in {where} also hold {quoted(map(text_of, unnamed))}. Name all in --mask-classes."
            )
        return Legend(named, border, snaps or lossy)
    if len(solid) < 2:
        raise UserError(f"Every mask in {where} is all {text_of(solid[0])}, so there is nothing to learn.")
    if white is not None:
        white = solid[_distances(np.array([white]), np.array(solid)).argmin()]
    classes = _named(solid, are_indices, mixes_1_and_255, white)
    if white is not None and BACKGROUND in classes.values() and classes[white] not in (BACKGROUND, "ignore"):
        raise _which_background(classes, white, where)
    return Legend(classes, border, snaps)


def _white_surround(border: Counter[int]) -> int | None:
    """The white or nearly white value that lies along most of the masks' borders, if there is one."""
    value = border.most_common(1)[0][0]
    highest = 65535 if any(_WHITE < each < COLOUR for each in border) else _WHITE
    is_white = _channels(np.array([value])).min() > _DARKEST_WHITE * highest
    return value if is_white and _share(border, value) > _BACKGROUND_BORDER else None


def _with_background(given: dict[int, str], pixels: Counter[int], white: int | None, where: object) -> dict[int, str]:
    """Make 0 the background of the `given` classes, unless they name it or another background."""
    if 0 in given:
        return given
    if BACKGROUND in given.values():
        if 0 in pixels:
            raise UserError(
                f"The masks in {where} also hold 0. Since --mask-classes has another background, add "
                f"0={BACKGROUND} or the class that 0 stands for."
            )
        return given
    if white is not None and _ANY in given and white not in given:
        raise _which_background({0: BACKGROUND, white: given[_ANY], _ANY: given[_ANY]}, white, where)
    return {0: BACKGROUND} | given


def _which_background(classes: dict[int, str], white: int, where: object) -> UserError:
    """Guessing would be unsafe: a background that is taken for a class gets a flattering Dice score."""
    black = next(value for value, name in classes.items() if name == BACKGROUND)
    others = "".join(
        f",{'*' if value == _ANY else text_of(value)}={name}"
        for value, name in classes.items()
        if value not in (black, white)
    )
    name = FOREGROUND if classes[white] == text_of(white) else classes[white]
    return UserError(
        f"The masks in {where} are white along most of their borders, so black may mark the objects. If it does, give "
        f"--mask-classes '{text_of(black)}={name},{text_of(white)}={BACKGROUND}{others}'. If black is the background, "
        f"give --mask-classes '{text_of(black)}={BACKGROUND},{text_of(white)}={name}{others}'."
    )


def refuse_mixed_backgrounds(legends: dict[str, Legend]) -> None:
    """`--mask-classes` holds for every class's folder, so black objects can't be meant for only some of them."""
    marked_black = {name: each for name, each in legends.items() if each.classes.get(0) == FOREGROUND}
    on_black = [name for name, each in marked_black.items() if _share(each.border, 0) > _BACKGROUND_BORDER]
    if 0 < len(on_black) < len(marked_black):
        raise UserError(
            f"--mask-classes says that black marks the objects, but the masks of {quoted(on_black)} are black along "
            "their borders, unlike the others. Save the masks of all classes as white on black."
        )


def _share(counts: Counter[int], value: int) -> float:
    """The share of the pixels that are near `value`."""
    near = _distances(np.array([value]), np.array(list(counts)))[0] <= _NEAR
    return float(np.array(list(counts.values()))[near].sum() / counts.total())


def _named(values: list[int], are_indices: bool, mixes_1_and_255: bool, surround: int | None) -> dict[int, str]:
    """Black is the background. Without black, it is matplotlib's purple, or else white round colours or greys."""
    distances = _distances(np.array([0, _MATPLOTLIB_ZERO]), np.array(values))
    darkest = [value for row in distances for value, distance in zip(values, row, strict=True) if distance < _NEAR / 4]
    white = [_WHITE] if _WHITE in values and max(values) >= COLOUR else []
    if surround is not None:
        white = [surround]
    background = ([0] if 0 in values else []) if are_indices else (darkest or white)[:1]
    marked = [value for value in values if value not in background]
    if background and (len(marked) == 1 or (marked == [1, _WHITE] and not mixes_1_and_255)):
        return dict.fromkeys(background, BACKGROUND) | dict.fromkeys(marked, FOREGROUND)
    names = {value: "ignore" if are_indices and value == _WHITE else text_of(value) for value in marked}
    return dict.fromkeys(background, BACKGROUND) | names


def _solid(pixels: Counter[int], flat: Counter[int], lossy: bool) -> list[int]:
    """The values that fill areas. Under JPEG, each stands for those near it."""
    solid: list[int] = []
    for value, count in flat.most_common():
        if count < 0.2 * pixels[value] or count < (1e-4 if lossy else 1e-6) * pixels.total() + 4:
            continue
        if not (lossy and solid and _distances(np.array([value]), np.array(solid)).min() <= _NEAR):
            solid.append(value)
        if len(solid) > _MOST_CLASSES:
            break
    if solid == [0] and _NEAR < max(pixels) <= _WHITE:  # Thin white lines have no flat pixel.
        solid.append(max(pixels))
    elif solid == [_WHITE] == [max(pixels)] and min(pixels) < _WHITE - _NEAR:  # Nor have thin black ones.
        solid.append(min(pixels))
    return sorted(solid)


def _stray(pixels: Counter[int], classes: list[int]) -> int | None:
    """A colour that no edge between two classes explains: that of a class whose marks are too small to be solid."""
    if len(classes) > _MOST_BLENDED or max(pixels) < COLOUR:
        return None
    values = np.array(list(pixels))
    colours, gaps = _channels(values).astype(np.float32), np.full(len(values), np.inf)
    for start, end in combinations_with_replacement(_channels(np.array(sorted(set(classes)))), 2):
        shares = ((colours - start) @ (end - start) / max(1, np.square(end - start).sum())).clip(0, 1)
        gaps = np.minimum(gaps, np.abs(colours - start - shares[:, None] * (end - start)).max(1))
    strays = sum(pixels[each] for each in values[gaps > 2 * _NEAR].tolist())
    return int(values[gaps.argmax()]) if strays > 1e-5 * pixels.total() + 4 else None


def _channels(values: np.ndarray) -> np.ndarray:
    return np.where(values[:, None] >= COLOUR, values[:, None] >> [16, 8, 0] & 255, values[:, None])


def _distances(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.abs(_channels(values)[:, None] - _channels(others)).max(2)


def _counted(values: np.ndarray) -> Counter[int]:
    """In rising order. A mask has long runs, so counting those is far quicker than sorting its pixels."""
    flat = values.ravel()
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1])[: len(flat)])
    distinct, runs = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(runs, np.diff(np.append(starts, len(flat))), len(distinct))
    return Counter(dict(zip(distinct.tolist(), counts.astype(np.int64).tolist(), strict=True)))
