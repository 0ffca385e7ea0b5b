"""`dualtrain pack`: a table or a folder of images becomes a shard set."""

import re
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from dualtrain.console import say, warn
from dualtrain.data.parts import Part, parse_part, part_positions
from dualtrain.data.shards import Manifest
from dualtrain.data.tables.table import FRAME
from dualtrain.dataframes import Frame, is_frame
from dualtrain.errors import RunError, UserError
from dualtrain.images.dropped import dropped_notes
from dualtrain.images.instruments import Bands, PairsLike, Tiling, parse_pairs
from dualtrain.images.masks import RunOrder
from dualtrain.images.roi import Roi
from dualtrain.images.settings import Packing
from dualtrain.images.survey import Wishes, surveyed
from dualtrain.notebook_display import Shown
from dualtrain.packing import unreadable
from dualtrain.packing.bucket import Bucket
from dualtrain.packing.destination import check_free, claim
from dualtrain.packing.filling import Filling
from dualtrain.packing.job_array import check_holds_only_parts, finished_manifest, join_parts, part_name
from dualtrain.packing.journal import Journal
from dualtrain.packing.listing import list_samples
from dualtrain.packing.masks.opening import MaskOptions, with_masks
from dualtrain.packing.masks.storing import as_picture
from dualtrain.packing.regions.cutting import Cutter, RunFinder
from dualtrain.packing.samples import Samples
from dualtrain.packing.series import in_series, is_volume
from dualtrain.packing.templates import channel_templates
from dualtrain.packing.wholes import leading_files
from dualtrain.packing.writer import ShardSetWriter
from dualtrain.recipe.values import listed
from dualtrain.system.addresses import check_paths, check_tables, checked, is_remote, join
from dualtrain.system.cgroups import usable_cores
from dualtrain.system.slurm import ArrayTask


@dataclass(frozen=True)
class PackResult(Shown):
    """The shards that `pack` wrote."""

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
    whole: str | None = None
    """In a Slurm job array, all the above is of this task's part, and this is the address of the whole packing."""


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
    channels: str | Sequence[int | str] | None = None,
    range: PairsLike | None = None,
    windows: PairsLike | None = None,
    neighbours: int = 0,
    frames: bool | None = None,
    series: bool = False,
    mpp: float | None = None,
    tile_size: int | None = None,
    max_tiles: int | None = None,
    assumed_mpp: float | None = None,
    masks: str | Path | None = None,
    mask_classes: str | None = None,
    missing_masks: Literal["stop", "empty", "skip", "ignore"] = "stop",
    run_order: RunOrder | None = None,
) -> PackResult:
    """Pack a table or frame of images, or a folder, zip or tar of them, into the new folder or fsspec address `out`.

    `size` is the box that images are fitted into: N, "HxW" or (H, W). `shard_size` counts samples;
    without it a shard holds about 1 GB. `part` is "I/N" or (I, N). Unreadable images are left out, up to
    the share `max_unreadable`. `workers` defaults to all cores. The same call resumes an unfinished pack.
    Without `part`, the tasks of a Slurm job array each pack one, and the last joins them.
    Bands, frames and levels are kept without being asked for. docs/instruments.md has the options from `channels` on,
    and docs/segmentation.md those from `masks` on.
    """
    check_tables(source=source)
    check_paths(out=out, images=images, masks=masks)
    if masks is None and (mask_classes or run_order or missing_masks != "stop"):
        raise UserError("--mask-classes, --missing-masks and --run-order go with --masks.")
    of_masks = None if masks is None else MaskOptions(Path(masks).expanduser(), mask_classes, missing_masks, run_order)
    wishes = Wishes(isinstance(channels, str) and channels == "rgb", frames is False, range == "auto")
    bands, tiling = (
        _bands(None if wishes.pictures else channels, range, windows, neighbours, image_column),
        _tiling(mpp, tile_size, max_tiles, assumed_mpp),
    )
    packing, part = (
        Packing(_parse_size(size), format, quality, roi, bits, bands, bool(frames), bool(series), tiling),
        parse_part(part),
    )
    image_column = ",".join(bands.files) if bands and bands.files else image_column
    unreadable.check_share(max_unreadable)
    for option, value, most in (("--shard-size", shard_size, 10**12), ("--workers", workers, 4096)):
        if value is not None and (type(value) is not int or not 1 <= value <= most):
            raise UserError(f"{option} {value} is not a count: use 1 to {most:,}.")
    task = ArrayTask() if part else ArrayTask.here()
    if task.count == 1:
        _free_destination(out)  # Before the source is read, which may take long.
    path = FRAME if is_frame(source) else Path(source).expanduser()
    samples = list_samples(
        source if is_frame(source) else path,
        Path(images).expanduser() if images else None,
        image_column,
        packing.extensions,
    )
    if neighbours and not (frames or is_volume(samples.path(0))):
        series, packing = True, replace(packing, series=True)
    samples = in_series(samples, reorder=True, needs_order=bool(neighbours)) if series else samples
    workers, mask_source = workers or usable_cores(), None
    if of_masks:
        samples, mask_source = with_masks(samples, of_masks, workers)
        packing = replace(packing, masking=mask_source.masking)
    headers = samples.headers()
    if of_masks:
        headers = [as_picture(samples.path(index), header) for index, header in enumerate(headers)]
    elif not series and len(leading := leading_files(samples, headers)) < len(samples):
        samples, headers = samples.in_order(leading), [headers[index] for index in leading]
    for note in samples.notes:
        warn(note)
    packing = surveyed(samples, headers, packing, wishes, workers)
    cutter = Cutter(samples, packing, _activation_maps, workers, mask_source)
    # The workers share each slide.
    order = _Order(path, samples, cutter, part, shard_size, max_unreadable, 1 if tiling else workers)
    order = replace(order, masks=str(of_masks.place) if of_masks else getattr(cutter.packing.roi, "masks", None))
    return _pack_as_a_task(order, str(out), task) if task.count > 1 else _pack_into(order, out)


def _bands(
    channels: str | Sequence[int | str] | None,
    ends: PairsLike | None,
    windows: PairsLike | None,
    neighbours: int,
    image_column: str | None,
) -> Bands | None:
    given = (
        []
        if channels in (None, "all")
        else [str(each).strip() for each in (channels.split(",") if isinstance(channels, str) else listed(channels))]
    )
    numbers = all(each.isdecimal() and len(each) < 9 for each in given) and "{channel}" not in (image_column or "")
    files = channel_templates(image_column, [] if numbers else given)
    if channels is None and ends is None and windows is None and not neighbours and not files:
        return None
    pairs = parse_pairs(None if ends == "auto" else ends, "--range"), parse_pairs(windows, "--windows")
    return Bands(tuple(map(int, given)) if numbers else (), None, *pairs, neighbours, files)


def _tiling(mpp: float | None, size: int | None, most: int | None, assumed_mpp: float | None) -> Tiling | None:
    given: dict[str, Any] = {
        name: value
        for name, value in (("size", size), ("most", most), ("assumed_mpp", assumed_mpp))
        if value is not None
    }
    if mpp is None and given:
        raise UserError("--tile-size, --max-tiles and --assumed-mpp go with --mpp, the scale of a slide's tiles.")
    return None if mpp is None else Tiling(mpp, **given)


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
    masks: str | None = None
    """A file or folder. If it changes, an unfinished pack starts again."""


def _free_destination(out: str | Path) -> tuple[Path, Bucket | None]:
    """The folder to write to, and the bucket that it is then uploaded to."""
    bucket = Bucket(str(out)) if is_remote(out) else None
    check_free(folder := bucket.staging if bucket else Path(checked(out)))
    return folder, bucket


def _pack_into(order: _Order, out: str | Path) -> PackResult:
    (folder, bucket), samples = _free_destination(out), order.samples
    try:
        with claim(folder) as manifest_file:
            if bucket:
                bucket.reserve()
            manifest, filling = _write(order, folder)
            manifest_file.write(manifest.text().encode())
            if bucket:
                manifest_file.flush()
                bucket.publish()
    except OSError as error:
        raise RunError(
            f"Writing to {folder} failed: {error.strerror}. Mend that, and the same command goes on from there."
        ) from error
    if bucket:
        shutil.rmtree(folder)
    for note in dropped_notes({kind: [samples.ids[at] for at in each] for kind, each in filling.dropped.items()}):
        warn(note)
    left_out = {samples.ids[index]: reason for index, reason in filling.unreadable.items()}
    result = _result(order, bucket.address if bucket else str(folder), manifest)
    return replace(result, path=folder, kept_whole=filling.kept_whole, unreadable=left_out)


def _pack_as_a_task(order: _Order, out: str, task: ArrayTask) -> PackResult:
    """One part, unless an earlier submission has packed it, or the array has more tasks than there are images."""
    count = min(task.count, len(order.samples))
    check_holds_only_parts(out, count)
    if task.position >= count:
        return _result(order, checked(out), None)
    order = replace(order, part=(part := (task.position + 1, count)))
    own = join(checked(out), part_name(part))
    result = _result(order, own, manifest) if (manifest := finished_manifest(own)) else _pack_into(order, own)
    if join_parts(out, count):
        say(f"All {count} parts are packed and joined. To train, set data.path={out}.")
    return replace(result, whole=checked(out))


def _result(order: _Order, address: str, manifest: Manifest | None) -> PackResult:
    shards = manifest.shards if manifest else []
    return PackResult(
        path=Path(address),
        address=address,
        samples=sum(shard.samples for shard in shards),
        shards=len(shards),
        bytes=sum(shard.bytes for shard in shards),
        columns=tuple(order.samples.columns),
        images=order.samples.folder,
        image_column=order.samples.image_column,
        fingerprint=manifest.fingerprint if manifest else "",
        kept_whole=0,
        unreadable={},
        part=order.part,
    )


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
        closing(
            Journal(folder, samples, options, order.masks, packing.bands.neighbours if packing.bands else 0)
        ) as journal,
        closing(ShardSetWriter(folder, samples, order.shard_size, (roi and roi.patches) or 1)) as writer,
    ):
        filling = Filling(folder, order.cutter, writer, journal, order.workers)
        filling.run(positions)
        unreadable.write_list(folder, samples, filling.unreadable)
        unreadable.refuse_too_many(folder, samples, filling.unreadable, len(positions), order.max_unreadable)
        unreadable.refuse_lost_class(samples, filling.unreadable, positions, order.part)
        return writer.finish(packing, order.part), filling


def _parse_size(size: int | str | tuple[int, int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    sides = re.fullmatch(r"\s*([1-9][0-9]{0,8})\s*(?:[xX]\s*([1-9][0-9]{0,8})\s*)?", text)
    if not sides:
        raise UserError(f"--size {text} is not a size: give N or HxW in pixels, as in 1024 or 768x512.")
    return int(sides[1]), int(sides[2] or sides[1])
