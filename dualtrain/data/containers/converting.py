"""How a container's images become what the loader reads: by the packing that `pack` would choose for them."""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, astuple, dataclass
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from rich.console import Console
from rich.progress import track

from dualtrain.errors import UserError
from dualtrain.images.bands import pack_bands
from dualtrain.images.codecs import PackedImage, for_source, pack_bytes, pack_pixels
from dualtrain.images.dropped import Dropped, check_dropped
from dualtrain.images.files import File
from dualtrain.images.header import Header
from dualtrain.images.held import HeldFile
from dualtrain.images.levels import Levels
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UnreadableImage
from dualtrain.images.stacks import read_levels
from dualtrain.images.survey import Wishes, surveyed
from dualtrain.system.atomic import atomically
from dualtrain.system.cache import locked
from dualtrain.system.cgroups import usable_cores

SHAPE_COLUMNS = ("height", "width", "channels", "bits")


@dataclass(frozen=True)
class StoredFiles:
    """A container's images as it stores them."""

    where: str
    ids: pa.Array
    read: Callable[[int], bytes]

    def __len__(self) -> int:
        return len(self.ids)

    def paths(self, index: int) -> list[File]:
        return [HeldFile(self.ids[index].as_py(), self.read(index))]

    def describe(self, index: int) -> str:
        return f"Sample {self.ids[index]} of {self.where}"


@dataclass(frozen=True)
class Conversion:
    packing: Packing
    images: pa.Table | None = None
    """With `bands` or `frames`: each image's `sample`, its `frame`, and its shape."""
    levels: Levels | None = None
    faults: Sequence[str] = ()


def converted(data: bytes, packing: Packing) -> list[PackedImage]:
    """One image, or each of its frames. Raises UnreadableImage."""
    dropped, file = set[Dropped](), HeldFile("", data)
    if not (packing.bands or packing.frames):
        images = [pack_bytes(data, packing, dropped if packing.refuses else None)]
    elif packing.bands:
        images = [pack_bands(frame, packing) for frame in read_levels([file], packing, dropped)]
    else:
        frames, own = read_levels([file], packing, dropped), for_source(packing, file.open("rb"))
        images = [pack_pixels(frame[..., 0] if frame.shape[2] == 1 else frame, own) for frame in frames]
    check_dropped(dropped, packing.refuses)
    return images


def conversion_of(
    files: StoredFiles, headers: Sequence[Header | None], given: Packing | None, folder: Path, key: str
) -> Conversion:
    """`given` is a run's packing. What takes a pass over the pixels is kept in `folder`, under this `key`."""
    if (part := next((at for at, each in enumerate(headers) if each and each.is_out_of_reach), None)) is not None:
        raise UserError(
            f"{files.describe(part)} is part of an OME-TIFF in several files, which can't be read in place. Pack that "
            "tar, or the folder of those files, with `dualtrain pack`, and name the shards."
        )
    given = given and _for_containers(given)
    if given and not (given.bands or given.frames):
        return Conversion(given)
    if not given and all(each.is_picture and each.frames == 1 and not each.has_alpha for each in set(headers) if each):
        return Conversion(_chosen(files, headers))
    name = hashlib.sha256(json.dumps([key, given and given.to_json()]).encode()).hexdigest()[:32]
    with locked(folder / f"{name}.lock"):
        try:
            images = pq.ParquetFile(folder / f"{name}.parquet", page_checksum_verification=True).read()
        except (OSError, pa.ArrowException):
            images = _listed(files, given or _chosen(files, headers))
            with atomically(folder / f"{name}.parquet") as partial:
                pq.write_table(images, partial, compression="zstd", write_page_checksum=True)
    saved, levels, faults = json.loads(images.schema.metadata[b"conversion"])
    packing = Packing.from_json(saved)
    return Conversion(packing, images if packing.bands or packing.frames else None, levels and Levels(**levels), faults)


def _for_containers(packing: Packing) -> Packing:
    """What gives the levels their meaning. A container's images are not cut or shrunk, and have no neighbours."""
    bands = None if packing.bands and (packing.bands.neighbours or packing.bands.files) else packing.bands
    return Packing(
        bits=packing.bits if bands else None,
        bands=bands,
        frames=packing.frames,
        lossless=packing.lossless,
        display_levels=packing.display_levels,
        refuses=packing.refuses,
        photographs=packing.photographs,
    )


def _chosen(files: StoredFiles, headers: Sequence[Header | None]) -> Packing:
    try:
        return surveyed(files, headers, Packing(), Wishes(), usable_cores())
    except UserError as error:
        raise UserError(f"{error} Tars and TFRecords take no such options in place: name the shards.") from None


def _listed(files: StoredFiles, packing: Packing) -> pa.Table:
    def outline(index: int) -> tuple[list[tuple[int, ...]], Levels | None] | str:
        try:
            images = converted(files.read(index), packing)
        except UnreadableImage as error:
            return f"{files.describe(index)} is unreadable: {error}."
        rows = [(index, frame, *astuple(each.shape)) for frame, each in enumerate(images)]
        return rows, reduce(add, [each.levels for each in images if each.levels]) if packing.bands else None

    rows, levels, faults = list[tuple[int, ...]](), None, []
    count = len(files) if packing.bands or packing.frames else 0
    with ThreadPoolExecutor(usable_cores()) as pool:
        each_file = pool.map(outline, range(count))
        for found in track(each_file, "Measuring, once", count, console=Console(stderr=True), transient=True):
            if isinstance(found, str):
                faults.append(found)
                continue
            rows += found[0]
            levels = levels + found[1] if levels and found[1] else found[1]
    columns = np.array(rows, np.int32).reshape(-1, 2 + len(SHAPE_COLUMNS)).T
    metadata = {"conversion": json.dumps([packing.to_json(), levels and asdict(levels), faults])}
    return pa.table(dict(zip(("sample", "frame", *SHAPE_COLUMNS), columns, strict=True)), metadata=metadata)
