"""`dualtrain pack`: a table or a folder of images becomes a shard set."""

import os
import re
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from dualtrain.data.images import Packing
from dualtrain.data.packing.destination import check_free, claim
from dualtrain.data.packing.listing import list_samples
from dualtrain.data.packing.samples import Samples
from dualtrain.data.packing.writer import ShardSetWriter
from dualtrain.data.regions.cutting import Cutter, PackedSample
from dualtrain.data.regions.settings import Roi
from dualtrain.data.source import UnreadableImage
from dualtrain.errors import RunError, UserError

# Enough that one slow image does not idle the other threads, few enough that memory stays flat.
_IMAGES_AHEAD_PER_WORKER = 4


@dataclass(frozen=True)
class PackResult:
    path: Path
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


def pack(
    source: str | Path,
    out: str | Path,
    *,
    images: str | Path | None = None,
    image_column: str | None = None,
    size: int | str | tuple[int, int] | None = None,
    format: Literal["jpeg", "png"] | None = None,
    quality: int = 90,
    shard_size: int | None = None,
    workers: int | None = None,
    roi: Roi | None = None,
) -> PackResult:
    """Pack a CSV or TSV table with its images, or a folder of class folders, into the new folder `out`.

    `size` is the box that images are fitted into: N, "HxW" or (H, W). `shard_size` counts samples;
    without it a shard holds about 1 GB. `workers` defaults to all cores.
    """
    packing = Packing(_parse_size(size), format, quality, roi)
    for option, value in (("--shard-size", shard_size), ("workers", workers)):
        if value is not None and (type(value) is not int or value < 1):
            raise UserError(f"{option} {value} is not a count: use 1 or more.")
    out = Path(out).expanduser()
    check_free(out)
    samples = list_samples(Path(source).expanduser(), Path(images).expanduser() if images else None, image_column)
    cutter, most_images = Cutter(samples, packing), (roi and roi.patches) or 1
    try:
        with claim(out) as manifest_file, closing(ShardSetWriter(out, samples, shard_size, most_images)) as writer:
            kept_whole = _write_images(samples, cutter, writer, workers or _cores())
            manifest = writer.finish(cutter.packing)
            manifest_file.write(manifest.model_dump_json(indent=2).encode() + b"\n")
    except OSError as error:
        raise RunError(f"Writing to {out} failed: {error.strerror}. Mend that and pack again.") from error
    return PackResult(
        path=out,
        samples=len(samples),
        shards=len(manifest.shards),
        bytes=sum(shard.bytes for shard in manifest.shards),
        columns=tuple(samples.columns),
        images=samples.folder,
        image_column=samples.image_column,
        fingerprint=manifest.fingerprint,
        kept_whole=kept_whole,
    )


def _parse_size(size: int | str | tuple[int, int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    sides = re.fullmatch(r"\s*([1-9][0-9]*)\s*(?:[xX]\s*([1-9][0-9]*)\s*)?", text)
    if not sides:
        raise UserError(f"--size {text} is not a size: give N or HxW in pixels, as in 1024 or 768x512.")
    return int(sides[1]), int(sides[2] or sides[1])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _write_images(samples: Samples, cutter: Cutter, writer: ShardSetWriter, workers: int) -> int:
    faults, kept_whole = [], 0
    progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True))
    with progress, closing(_packed_in_order(samples, cutter, workers)) as results:
        task = progress.add_task("Packing", total=len(samples))
        for index, result in enumerate(results):
            try:
                sample = result.result()
            except (UnreadableImage, OSError) as error:
                faults.append(f"{samples.describe(index)}: {getattr(error, 'strerror', None) or error}")
                # Going on finds every bad file in one pass, not one for each attempt.
                progress.update(task, description=f"Checking the rest ({len(faults)} unreadable)")
            else:
                kept_whole += sample.whole
                if not faults:
                    writer.add(sample.images)
            progress.advance(task)
    if faults:
        raise UserError(
            f"{len(faults):,} of {len(samples):,} images can't be read, so nothing was packed:\n  "
            + "\n  ".join(faults)
            + f"\nReplace these files or remove {'their rows' if samples.rows else 'them'}, and pack again."
        )
    return kept_whole


def _packed_in_order(samples: Samples, cutter: Cutter, workers: int) -> Generator[Future[PackedSample], None, None]:
    # Threads, since the codecs and the resize release the GIL, and processes would need a guarded script.
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[PackedSample]] = deque()
    try:
        for index in range(len(samples)):
            pending.append(pool.submit(cutter, index))
            if len(pending) > _IMAGES_AHEAD_PER_WORKER * workers:
                yield pending.popleft()
        yield from pending
    finally:
        pool.shutdown(cancel_futures=True)
