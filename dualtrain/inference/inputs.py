"""What `--input` names, as the samples that a run expects."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dualtrain.console import warn
from dualtrain.data.dataset import Dataset
from dualtrain.data.lineage import Identities
from dualtrain.data.opening import is_container, open_source
from dualtrain.dataframes import Frame, is_frame
from dualtrain.errors import UserError
from dualtrain.images.files import File, count_extensions, is_lone_image, list_files, skipped_notes, split_images
from dualtrain.images.roi import Roi
from dualtrain.images.settings import Packing
from dualtrain.inference.raw import RawSamples
from dualtrain.inference.trained import Member
from dualtrain.packing.listing import list_samples
from dualtrain.packing.samples import Samples
from dualtrain.packing.wholes import leading_files
from dualtrain.recipe.dataframe_tables import saved_frame
from dualtrain.recipe.schema import Data, Hardware, Source

_LEAST_SHARE_OF_SIZE = 0.85
"""Shards that are only a little smaller than a run's own, such as 896 px for 1024, are taken."""


@dataclass(frozen=True)
class RawOptions:
    images: str | Path | None = None
    image_column: str | None = None
    roi_masks: str | Path | None = None
    roi_run: str | Path | None = None
    table: str | Path | Frame | None = None
    labelled: bool = False
    """Whether a folder's subfolders and metadata are read as columns."""
    skips_views: bool = False
    """Whether a sample with an unreadable view is scored on its other views."""


def open_input(run: Member, address: str | Path | Frame, options: RawOptions) -> Dataset | RawSamples:
    notes: list[str] = []
    source: Dataset | RawSamples
    table = saved_frame(options.table, Hardware().cache_dir) if is_frame(options.table) else options.table
    if not is_frame(address) and is_container(str(address)):
        if options.images or options.image_column or options.roi_masks or options.roi_run:
            raise UserError(f"{address} is packed already, so --images, --image-column and --roi options don't apply.")
        source = _packed(run, str(address), str(table) if table else None)
        notes = source.notes
    elif table:
        raise UserError("--table adds columns to shards. For raw images, give the table itself as --input.")
    else:
        samples = raw_files(address, options, run.packing)
        if (run.packing.makes_bags or run.packing.bands) and not run.packing.series:
            samples = samples.in_order(leading_files(samples, samples.headers()))
        source = RawSamples(
            samples, packing_for(run, options), run.recipe.data.views, notes, skips_views=options.skips_views
        )
    for note in notes:
        warn(note)
    return source


def identities_of(source: Dataset | RawSamples) -> Identities:
    return Identities.of(source) if isinstance(source, Dataset) else source.identities()


def _packed(run: Member, address: str, table: str | None) -> Dataset:
    first = run.recipe.data.sources[0]
    entry = Source(path=address, image_feature=first.image_feature, id_feature=first.id_feature)
    views, source = run.recipe.data.views, open_source(entry, Hardware(), run.packing)
    if source.packing.frames != run.packing.frames and not (views and views.by):
        kept, option = ("all frames", "--frames") if run.packing.frames else ("one frame", "--no-frames")
        raise UserError(
            f"{run.address} was trained on {kept} of each file, unlike {address}. Give the raw images, or pack them "
            f"with {option}."
        )
    dataset = Dataset(Data(path=[entry], table=table, views=views, validation=None), sources=[source])
    # Where the masks and the finding run lie does not matter.
    theirs, ours = (
        replace(roi, masks=roi.masks and "given", run=roi.run and "given") if roi else None
        for roi in (dataset.packing.roi, run.packing.roi)
    )
    if theirs != ours:
        pieces = f" Its --roi-pieces is {ours.pieces}." if ours and ours.foreground else ""
        raise UserError(
            f"{address} was packed with other regions or patches than {run.address} was trained on. Give the raw "
            f"images instead, or pack them with the same options.{pieces}"
        )
    if dataset.packing.levels_mean != run.packing.levels_mean or (
        run.packing.bands and dataset.shapes.channels != run.encoding.channels
    ):
        raise UserError(
            f"{address} was packed with {dataset.packing.levels_mean}, and {run.address} was trained on "
            f"{run.encoding.channels} channels with {run.packing.levels_mean}. Give the raw images, or pack them so."
        )
    _refuse_lost_detail(run, dataset, address)
    return dataset


def _refuse_lost_detail(run: Member, dataset: Dataset, address: str) -> None:
    """Refuse shards whose images were shrunk below what the model sees, and below what its own images were."""
    box, own_box = dataset.packing.size, run.packing.size
    if box is None or box == own_box:
        return
    sizes = dataset.shapes.image_sizes
    shrunk = sizes[(sizes == box).any(1)]
    wanted = np.minimum(run.recipe.train.image_size, own_box or np.inf)
    if (shrunk < _LEAST_SHARE_OF_SIZE * wanted).all(1).any():
        remedy = f"with --size {own_box[0]}x{own_box[1]}" if own_box else "without --size"
        raise UserError(
            f"{address} was shrunk to {box[0]}x{box[1]} px, so it lacks detail that {run.address} was trained on. "
            f"Give the raw images, or pack them {remedy}."
        )


def raw_files(address: str | Path | Frame, options: RawOptions, packing: Packing) -> Samples:
    images = Path(options.images).expanduser() if options.images else None
    files_by_channel = ",".join(packing.bands.files) if packing.bands else ""
    if is_frame(address):
        return list_samples(address, images, options.image_column or files_by_channel or None)
    path = Path(address).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Give shards, a folder of images, one image, or a table.")
    if path.is_file() and not is_lone_image(path):
        return list_samples(path, images, options.image_column or files_by_channel or None)
    if options.labelled and not path.is_file():
        return list_samples(path, images, options.image_column, packing.extensions)
    if options.images or options.image_column:
        raise UserError(f"--images and --image-column go with a table, and {path} is none.")
    if path.is_file():
        return Samples(path.parent.absolute(), [path.name], [path.name], {})
    files: dict[str, File] = {name: path / name for name in list_files(path)}
    names, others = split_images(path, files, packing.extensions)
    return Samples(path.absolute(), names, names, {}, notes=skipped_notes(path, count_extensions(others)))


def packing_for(run: Member, options: RawOptions) -> Packing:
    roi = run.packing.roi or Roi(foreground=True)  # Which takes neither option.
    if bool(roi.masks) != bool(options.roi_masks):
        need = "was trained on regions from masks: give" if roi.masks else "uses no masks: drop"
        raise UserError(f"{run.address} {need} --roi-masks.")
    if options.roi_run and not roi.run:
        raise UserError(f"{run.address} takes no regions from another run: drop --roi-run.")
    moved = {"masks": options.roi_masks and str(options.roi_masks), "run": str(options.roi_run or "") or roi.run}
    return replace(run.packing, roi=run.packing.roi and replace(roi, **moved))  # type: ignore[arg-type]
