"""`--series`: DICOM files in their anatomical order, whatever their names."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dualtrain.errors import UserError, quoted
from dualtrain.images.codecs import as_unreadable, dicom_reader
from dualtrain.images.formats import is_dicom
from dualtrain.images.shapes import UnreadableImage
from dualtrain.packing.samples import Samples

_THREADS = 8


def in_series(samples: Samples, reorder: bool, apart: str | None = None) -> Samples:
    """With each one's neighbours, and the columns `series` and `study`.

    Files that differ in the column `apart` are never one series.
    """

    def header(index: int) -> Any:
        with suppress(UnreadableImage, OSError), samples.path(index).open("rb") as file, as_unreadable():
            return dicom_reader().read_slice(file) if is_dicom(file) else None
        return None

    with ThreadPoolExecutor(_THREADS) as pool:
        slices = list(pool.map(header, range(len(samples))))
    if not any(each and each.series for each in slices):
        raise UserError(f"--series needs DICOM files with a SeriesInstanceUID, and {samples.describe(0)} is none.")
    members = defaultdict(list)
    for index, each in enumerate(slices):
        own = samples.columns[apart][index] if apart in samples.columns else ""
        members[(each and each.series) or index, own].append(index)
    neighbours, order, unordered = [(index, index) for index in range(len(samples))], [], []
    for files in members.values():
        known = [key for key in ("depth", "number") if all(getattr(slices[at], key, None) is not None for at in files)]
        files.sort(key=lambda at: [getattr(slices[at], key) for key in known])
        unordered += [samples.ids[files[0]]] * (len(files) > 1 and not known)
        for place, index in enumerate(files):
            neighbours[index] = files[max(0, place - 1)], files[min(len(files) - 1, place + 1)]
        order += files
    taken = set(map(str.casefold, samples.columns))
    # An unreadable file stands alone, and is named when it is packed.
    found = {
        name: [getattr(each, name, "") or samples.ids[at] for at, each in enumerate(slices)]
        for name in ("series", "study")
        if name not in taken
    }
    notes = [f"{len(unordered)} series, such as that of {quoted(unordered[:1])}, give no order, and keep their files'."]
    samples = replace(
        samples, columns=samples.columns | found, neighbours=neighbours, notes=samples.notes + notes * bool(unordered)
    )
    return samples.in_order(order) if reorder else samples
