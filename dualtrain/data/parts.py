"""`--part I/N`: consecutive stretches of a source, which listed in order are the whole packing."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from dualtrain.data.source import IndexedSource
from dualtrain.errors import UserError
from dualtrain.images.settings import Packing

Part = tuple[int, int]
"""Part I of N, counted from 1."""


def parse_part(part: str | Part | None) -> Part | None:
    if part is None:
        return None
    text = "/".join(map(str, part)) if isinstance(part, tuple | list) else str(part)
    numbers = re.fullmatch(r"\s*([0-9]{1,12})\s*/\s*([0-9]{1,12})\s*", text)
    if not numbers or not 1 <= int(numbers[1]) <= int(numbers[2]):
        raise UserError(f"--part {text} is not a part: give I/N with I from 1 to N, as in 2/4.")
    return int(numbers[1]), int(numbers[2])


def part_positions(samples: int, part: Part | None) -> range:
    number, count = part or (1, 1)
    if count > samples:
        raise UserError(f"--part {number}/{count} asks for more parts than the {samples:,} images. Use fewer.")
    return range(samples * (number - 1) // count, samples * number // count)


def missing_parts(sources: Sequence[IndexedSource]) -> list[str]:
    """The parts, as `2/4`, that these sources lack of being whole packings."""
    packings = defaultdict(list)
    for source in sources:
        if part := getattr(source, "part", None):
            packings[part[1], _without_paths(source.packing)].append(part[0])
    missing = []
    for (count, _), numbers in packings.items():
        times = max(map(numbers.count, numbers))  # Two sources may each have been packed in this many parts.
        missing += [f"{number}/{count}" for number in range(1, count + 1) if numbers.count(number) < times]
    return missing


def _without_paths(packing: Packing) -> Packing:
    """Each machine may keep the masks and the run in another place."""
    roi = packing.roi
    return replace(packing, roi=roi and replace(roi, masks=roi.masks and "masks", run=roi.run and "run"))
