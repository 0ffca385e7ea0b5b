"""The `pack` command's options."""

from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

import dualtrain
from dualtrain.console import warn
from dualtrain.redaction import redacted
from dualtrain.units import format_bytes

_FAULTS_TO_SHOW = 20


def pack(
    source: Annotated[Path, typer.Argument(help="A table of images, or a folder, zip or tar of class folders.")],
    out: Annotated[str, typer.Argument(help="A new folder for the shards, or an address such as gs://bucket/name.")],
    images: Annotated[Path | None, typer.Option(help="The table's image folder.")] = None,
    image_column: Annotated[
        str | None, typer.Option(help="The files' column, or a path like {patient}/{image}.dcm.")
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="N|HxW", help="Shrink images to fit this.")] = None,
    format: Annotated[str | None, typer.Option(metavar="jpeg|png", help="Store all images so.")] = None,
    bits: Annotated[int | None, typer.Option(metavar="8|16", help="8 scales deeper images down.")] = None,
    quality: Annotated[int, typer.Option(help="JPEG quality of re-encoded images.")] = 90,
    shard_size: Annotated[int | None, typer.Option(help="Samples per shard, instead of about 1 GB.")] = None,
    part: Annotated[str | None, typer.Option(metavar="I/N", help="Pack only the Ith of N stretches.")] = None,
    max_unreadable: Annotated[float, typer.Option(help="The share of images that may be left out.")] = 0.01,
    workers: Annotated[int | None, typer.Option(help="Images in work at once. Default: one per core.")] = None,
    roi_foreground: Annotated[bool, typer.Option("--roi-foreground", help="Cut out what stands out.")] = False,
    roi_pieces: Annotated[
        str | None, typer.Option(metavar="all|comparable|largest", help="Default: comparable, or all for patches.")
    ] = None,
    roi_boxes: Annotated[str | None, typer.Option(metavar="A,B,C,D", help="Cut out these columns' box.")] = None,
    box_format: Annotated[str | None, typer.Option(metavar="xyxy|xywh", help="Default: xyxy.")] = None,
    roi_masks: Annotated[Path | None, typer.Option(help="Cut out what this folder's masks mark.")] = None,
    roi_run: Annotated[str | None, typer.Option(help="Cut out where this run looks.")] = None,
    roi_margin: Annotated[float | None, typer.Option(help="A share added on each side. Default: 0.02.")] = None,
    patches: Annotated[int | None, typer.Option(help="Store this many tiles in place of one crop.")] = None,
    patch_size: Annotated[int | None, typer.Option(help="A tile's side. Default: 512.")] = None,
    mirror: Annotated[str | None, typer.Option(metavar="left|right", help="The foreground's side.")] = None,
    channels: Annotated[
        str | None,
        typer.Option(metavar="all|1,2,5|rgb", help="Keep these channels as data, or with rgb only a picture."),
    ] = None,
    range: Annotated[str | None, typer.Option(metavar="LOW:HIGH|auto", help="The values to map to levels.")] = None,
    windows: Annotated[str | None, typer.Option(metavar="C:W,...", help="CT windows, each a channel.")] = None,
    neighbours: Annotated[int, typer.Option(help="So many slices on either side, as channels.")] = 0,
    frames: Annotated[
        bool | None,
        typer.Option("--frames/--no-frames", help="Keep all frames, or only the first. Default: by the files."),
    ] = None,
    series: Annotated[bool, typer.Option("--series", help="Put DICOM slices in anatomical order.")] = False,
    mpp: Annotated[float | None, typer.Option(help="Cut slides into tiles of these micrometres a pixel.")] = None,
    tile_size: Annotated[int | None, typer.Option(help="Their side. Default: 256.")] = None,
    max_tiles: Annotated[int | None, typer.Option(help="The most of one slide. Default: 10,000.")] = None,
    assumed_mpp: Annotated[float | None, typer.Option(help="The scale of slides that give none.")] = None,
    masks: Annotated[
        Path | None, typer.Option(help="Masks to segment by: a folder, a table of run-length codes, or COCO's JSON.")
    ] = None,
    mask_classes: Annotated[
        str | None, typer.Option(metavar="VALUE=NAME,...", help="What the masks' levels or colours stand for.")
    ] = None,
    missing_masks: Annotated[
        str, typer.Option(metavar="stop|empty|skip|ignore", help="What becomes of an image without a mask.")
    ] = "stop",
    run_order: Annotated[
        str | None, typer.Option(metavar="columns|rows", help="How run-length codes count. Default: by the masks.")
    ] = None,
) -> None:
    """Turn images and their labels into WebDataset shards. The same command again resumes."""
    region: dict[str, Any] = {
        "foreground": roi_foreground or None,
        "pieces": roi_pieces,
        "boxes": roi_boxes,
        "box_format": box_format,
        "masks": roi_masks,
        "run": roi_run,
        "margin": roi_margin,
        "patches": patches,
        "patch_size": patch_size,
        "mirror": mirror,
    }
    region = {name: value for name, value in region.items() if value is not None}
    roi = dualtrain.Roi(**region) if region else None
    options: dict[str, Any] = {"size": size, "format": format, "quality": quality, "shard_size": shard_size}
    options |= {"bits": bits, "part": part, "max_unreadable": max_unreadable, "workers": workers}
    options |= {"channels": channels, "range": range, "windows": windows, "neighbours": neighbours}
    options |= {"frames": frames, "series": series}
    options |= {"mpp": mpp, "tile_size": tile_size, "max_tiles": max_tiles, "assumed_mpp": assumed_mpp}
    options |= {"masks": masks, "mask_classes": mask_classes, "missing_masks": missing_masks, "run_order": run_order}
    result = dualtrain.pack(source, out, images=images, image_column=image_column, roi=roi, **options)
    named = f", named by column {result.image_column}," if result.image_column else ""
    size = format_bytes(result.bytes)
    print(f"Packed {result.samples} images from {result.images}{named} into {redacted(result.address)} ({size}).")
    if roi and roi.finds:
        print(f"{result.kept_whole} had no region and were kept whole.")
    print(f"Columns: {', '.join(result.columns) or 'none'}")
    if result.part:
        number, count = result.part
        if result.whole:
            then = f"The last task to finish joins them all in {redacted(result.whole)}"
        else:
            then = "To train, list every part's folder in data.path, in order"
        print(f"This is part {number} of {count}. {then}.")
    if result.unreadable:
        named = "".join(f"\n  {name}: {reason}" for name, reason in islice(result.unreadable.items(), _FAULTS_TO_SHOW))
        warn(f"{len(result.unreadable)} unreadable left out. {result.address}/unreadable.jsonl lists all.{named}")
