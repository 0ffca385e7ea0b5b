"""One sample for each object that lies in several files: a DICOM slide's levels, or an OME-TIFF's planes."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence

from dualtrain.errors import UserError
from dualtrain.images.header import Header
from dualtrain.packing.samples import Samples


def leading_files(samples: Samples, headers: Sequence[Header | None]) -> list[int]:
    """The positions of the samples that remain. Each object's leading file is read together with its others."""
    if samples.more_files:  # The user has said which file is which channel.
        return list(range(len(samples)))
    wholes = defaultdict(list)
    for index, header in enumerate(headers):
        if header and header.whole:
            wholes[posixpath.dirname(samples.files[index]), header.whole].append((-header.rank, index))
    others = set()
    for files in wholes.values():
        first, *rest = (index for _, index in sorted(files))
        _check_alike(samples, first, rest)
        others.update(rest)
    return [index for index in range(len(samples)) if index not in others]


def _check_alike(samples: Samples, first: int, rest: list[int]) -> None:
    for name, cells in samples.columns.items():
        names_files = all(cells[index] in samples.files[index] for index in (first, *rest))
        other = next((index for index in rest if cells[index] != cells[first]), None)
        if other is not None and not names_files:
            raise UserError(
                f"{samples.describe(first)} and {samples.describe(other)} are parts of one slide or image, but differ "
                f"in column {name}. Keep one row for it: the other files are found beside that one."
            )
