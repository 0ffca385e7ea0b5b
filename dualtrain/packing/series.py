"""`--series`: DICOM files in their anatomical order, whatever their names."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from dualtrain.errors import UserError, quoted
from dualtrain.images.codecs import as_unreadable, dicom_reader
from dualtrain.images.files import File
from dualtrain.images.formats import NIFTI_EXTENSIONS, is_dicom
from dualtrain.images.shapes import UnreadableImage
from dualtrain.images.slices import Slice, is_ordered, stacks_of
from dualtrain.packing.samples import Samples

_THREADS = 8


def is_volume(file: File) -> bool:
    """Whether it is named as a NIfTI file, which holds its slices' neighbours itself."""
    return file.name.lower().endswith(NIFTI_EXTENSIONS)


def in_series(samples: Samples, reorder: bool, needs_order: bool, apart: str | None = None) -> Samples:
    """Add each slice's neighbours, and the columns `series` and `study`.

    Neighbours come from one stack: a scout view or another phase in the same series is none. `needs_order` refuses a
    stack whose headers give no order. Files that differ in the column `apart` are never one series.
    """

    def header(index: int) -> Slice | None:
        with suppress(UnreadableImage, OSError), samples.path(index).open("rb") as file, as_unreadable():
            return dicom_reader().read_slice(file) if is_dicom(file) else None
        return None

    with ThreadPoolExecutor(_THREADS) as pool:
        slices = list(pool.map(header, range(len(samples))))
    if not any(each and each.series for each in slices):
        raise UserError(
            f"--series needs DICOM files with a SeriesInstanceUID, and {samples.describe(0)} is none. Leave it out "
            "for NIfTI volumes and other files that each hold a whole scan."
        )
    members = defaultdict(list)
    for index, each in enumerate(slices):
        own = samples.columns[apart][index] if apart in samples.columns else ""
        members[(each and each.series) or index, own].append(index)
    neighbours, order, unordered = [(index, index) for index in range(len(samples))], [], []
    for files in members.values():
        own_slices = [slices[index] or Slice() for index in files]
        for places in stacks_of(own_slices):
            stack, first = [files[place] for place in places], slices[files[places[0]]]
            if not is_ordered([own_slices[place] for place in places]) or (first and not first.series):
                unordered.append(stack[0])
            for place, index in enumerate(stack):
                neighbours[index] = stack[max(0, place - 1)], stack[min(len(stack) - 1, place + 1)]
            order += stack
    if unordered and needs_order:
        raise UserError(
            f"{len(unordered):,} series, such as that of {samples.describe(unordered[0])}, give no order, so a slice's "
            "neighbours are not known. Each file needs a SeriesInstanceUID, and an ImagePositionPatient or an "
            "InstanceNumber of its own. Mend or remove those files, or pack without --neighbours."
        )
    taken = set(map(str.casefold, samples.columns))
    # An unreadable file stands alone, and is named when it is packed.
    found = {
        name: [getattr(each, name, "") or samples.ids[at] for at, each in enumerate(slices)]
        for name in ("series", "study")
        if name not in taken
    }
    examples = quoted([samples.ids[index] for index in unordered[:1]])
    notes = [f"{len(unordered)} series, such as that of {examples}, give no order, and keep that of their files."]
    samples = replace(
        samples, columns=samples.columns | found, neighbours=neighbours, notes=samples.notes + notes * bool(unordered)
    )
    return samples.in_order(order) if reorder else samples
