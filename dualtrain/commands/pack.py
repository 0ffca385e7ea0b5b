"""`dualtrain pack`: a table or a folder of images becomes a shard set."""

import re
import shutil
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dualtrain.console import warn
from dualtrain.data.parts import Part, parse_part, part_positions
from dualtrain.data.shards import Manifest
from dualtrain.data.tables.table import FRAME
from dualtrain.errors import RunError, UserError
from dualtrain.frames import Frame, is_frame
from dualtrain.host.cgroups import usable_cores
from dualtrain.images.roi import Roi
from dualtrain.images.settings import Packing
from dualtrain.packing import unreadable
from dualtrain.packing.bucket import Bucket
from dualtrain.packing.destination import check_free, claim
from dualtrain.packing.filling import Filling
from dualtrain.packing.journal import Journal
from dualtrain.packing.listing import list_samples
from dualtrain.packing.regions.cutting import Cutter, RunFinder
from dualtrain.packing.samples import Samples
from dualtrain.packing.writer import ShardSetWriter
from dualtrain.storage.addresses import check_paths, check_tables, checked, is_remote


@dataclass(frozen=True)
class PackResult:
    path: Path
    """The local folder. For an upload it is the staging folder, which is gone."""
    address: str
    """What `data.path` takes."""
    samples: int
    shards: int
    bytes: int
    """Of all the tars."""
    columns: tuple[str, ...]
    images: Path
    """The folder that the images came from."""
    image_column: str | None
    """None when the source is a folder."""
    fingerprint: str
    kept_whole: int
    """Images in which no region of interest was found."""
    unreadable: dict[str, str]
    """The id of each image that was left out, with the reason."""
    part: Part | None


def pack(
    source: str | Path | Frame,
    out: str | Path,
    *,
    images: str | Path | None = None,
    image_column: str | None = None,
    size: int | str | tuple[int, int] | None = None,
    format: Literal["jpeg", "png"] | None = None,
    bits: Literal[8, 16] | None = None,
    quality: int = 90,
    shard_size: int | None = None,
    part: str | Part | None = None,
    max_unreadable: float = 0.01,
    workers: int | None = None,
    roi: Roi | None = None,
) -> PackResult:
    """Pack a table or frame of images, or a folder, zip or tar of them, into the new folder or fsspec address `out`.

    `size` is the box that images are fitted into: N, "HxW" or (H, W). `shard_size` counts samples;
    without it a shard holds about 1 GB. `part` is "I/N" or (I, N). Unreadable images are left out, up to
    the share `max_unreadable`. `workers` defaults to all cores. The same call resumes an unfinished pack.
    """
    check_tables(source=source)
    check_paths(out=out, images=images)
    packing, part = Packing(_parse_size(size), format, quality, roi, bits), parse_part(part)
    unreadable.check_share(max_unreadable)
    for option, value, most in (("--shard-size", shard_size, 10**12), ("--workers", workers, 4096)):
        if value is not None and (type(value) is not int or not 1 <= value <= most):
            raise UserError(f"{option} {value} is not a count: use 1 to {most:,}.")
    bucket = Bucket(str(out)) if is_remote(out) else None
    folder = bucket.staging if bucket else Path(checked(out))
    check_free(folder)
    path = FRAME if is_frame(source) else Path(source).expanduser()
    samples = list_samples(
        source if is_frame(source) else path, Path(images).expanduser() if images else None, image_column
    )
    for note in samples.notes:
        warn(note)
    cutter = Cutter(samples, packing, _activation_maps)
    order = _Order(path, samples, cutter, part, shard_size, max_unreadable, workers or usable_cores())
    try:
        with claim(folder) as manifest_file:
            if bucket:
                bucket.reserve()
            manifest, filling = _write(order, folder)
            manifest_file.write(manifest.model_dump_json(indent=2).encode() + b"\n")
            if bucket:
                manifest_file.flush()
                bucket.publish()
    except OSError as error:
        raise RunError(
            f"Writing to {folder} failed: {error.strerror}. Mend that, and the same command goes on from there."
        ) from error
    if bucket:
        shutil.rmtree(folder)
    return PackResult(
        path=folder,
        address=bucket.address if bucket else str(folder),
        samples=sum(shard.samples for shard in manifest.shards),
        shards=len(manifest.shards),
        bytes=sum(shard.bytes for shard in manifest.shards),
        columns=tuple(samples.columns),
        images=samples.folder,
        image_column=samples.image_column,
        fingerprint=manifest.fingerprint,
        kept_whole=filling.kept_whole,
        unreadable={samples.ids[index]: reason for index, reason in filling.unreadable.items()},
        part=part,
    )


def _activation_maps(address: str, sha256: str | None) -> RunFinder:
    from dualtrain.inference.activation import ActivationMaps  # It loads torch, which no other packing needs.

    return ActivationMaps(address, sha256)


@dataclass(frozen=True)
class _Order:
    source: Path
    samples: Samples
    cutter: Cutter
    part: Part | None
    shard_size: int | None
    max_unreadable: float
    workers: int


def _write(order: _Order, folder: Path) -> tuple[Manifest, Filling]:
    """Everything but the manifest's file."""
    samples, packing, roi = order.samples, order.cutter.packing, order.cutter.packing.roi
    positions = part_positions(len(samples), order.part)
    # The source's name and not its path, since a drive may be mounted elsewhere tomorrow.
    options = {
        "source": order.source.resolve().name,
        "part": order.part,
        "shard-size": order.shard_size,
    } | packing.to_json()
    with (
        closing(Journal(folder, samples, options, roi.masks if roi else None)) as journal,
        closing(ShardSetWriter(folder, samples, order.shard_size, (roi and roi.patches) or 1)) as writer,
    ):
        filling = Filling(folder, order.cutter, writer, journal, order.workers)
        filling.run(positions)
        unreadable.write_list(folder, samples, filling.unreadable)
        unreadable.refuse_too_many(folder, samples, filling.unreadable, len(positions), order.max_unreadable)
        return writer.finish(packing, order.part), filling


def _parse_size(size: int | str | tuple[int, int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    sides = re.fullmatch(r"\s*([1-9][0-9]{0,8})\s*(?:[xX]\s*([1-9][0-9]{0,8})\s*)?", text)
    if not sides:
        raise UserError(f"--size {text} is not a size: give N or HxW in pixels, as in 1024 or 768x512.")
    return int(sides[1]), int(sides[2] or sides[1])
