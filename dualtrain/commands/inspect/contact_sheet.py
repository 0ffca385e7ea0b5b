"""A contact sheet: samples as they are stored, or a batch as the model will see it."""

import math
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from dualtrain.backends.protocol import Traits
from dualtrain.data.dataset import Dataset
from dualtrain.errors import UserError
from dualtrain.images.overlays import squared, with_mask
from dualtrain.loading.batch import Batch
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.loader import Request
from dualtrain.loading.requests import TrainingRequests, scoring_requests
from dualtrain.loading.sampler import SampleOrder, Share, balanced_frequencies
from dualtrain.loading.tiles import epoch_rows
from dualtrain.recipe.augment import Augment
from dualtrain.recipe.schema import Recipe
from dualtrain.system.outputs import check_output, replacing
from dualtrain.tasks.base import Task
from dualtrain.tasks.labels import Labels
from dualtrain.transforms.augment import check_augment_plugins
from dualtrain.transforms.geometry import Geometry
from dualtrain.transforms.previews import previews

MAX_TILES = 64
_SIDE, _CAPTION, _GAP = 256, 16, 4
_KIND = "a contact sheet"

Tile = tuple[Image.Image, str]


def stored_tiles(dataset: Dataset, captions: list[str] | None) -> list[Tile]:
    """Whole images, from all over the data set."""
    samples = np.unique(np.linspace(0, len(dataset) - 1, max(1, MAX_TILES // dataset.shapes.views)).astype(int))
    cropping = Cropping((_SIDE, _SIDE), "pad", Augment())
    requests = list(scoring_requests(samples, cropping, dataset.shapes.sizes, Share(0, 1, 1)))
    tiles = _tiles(dataset, cropping, requests, captions)
    if (masks := dataset.masks) is None:
        return tiles
    return [
        (with_mask(picture, squared(masks.whole_mask(sample)), masks.masking), caption)
        for sample, (picture, caption) in zip(samples.tolist(), tiles, strict=True)
    ]


def first_batch_tiles(dataset: Dataset, labels: Labels, recipe: Recipe, captions: list[str] | None) -> list[Tile]:
    stage, seed = recipe.stage_recipes()[0], recipe.run.seed
    check_augment_plugins(stage.augment)
    cropping, pair = Cropping.of(stage), 1 + stage.augment.mixes
    rows = epoch_rows(recipe, dataset.masks, labels.training)
    frequencies = balanced_frequencies(
        labels.strata[labels.training[rows]], recipe.train.balance, labels.labelled[rows]
    )
    batch_size = min(stage.train.batch_size, len(rows) // pair * pair)
    order = SampleOrder(labels.training[rows], batch_size, seed, frequencies=frequencies)
    requests = TrainingRequests(order, cropping, dataset.shapes.sizes, labels.targets, seed)
    shown = list(requests.between(0, 1, Share(0, 1, pair)))[: max(1, MAX_TILES // dataset.shapes.views // pair)]
    return _tiles(dataset, cropping, shown, captions, None if labels.task.has_own_rows else labels.task)


def _marked(task: Task, cropping: Cropping, picture: Image.Image, batch: Batch, slot: int) -> Image.Image:
    """The picture with its boxes and points, as the loss gets them."""
    moved = task.transform(batch.targets, Geometry(batch, cropping.size, cropping.augment, Traits("fp32")))
    arrays = {name: moved[name][slot].numpy() for name in task.target_shapes}
    return task.with_targets(picture, arrays, picture.width / cropping.size[1])


def _tiles(
    dataset: Dataset, cropping: Cropping, requests: list[Request], captions: list[str] | None, task: Task | None = None
) -> list[Tile]:
    tiles, marked = [], partial(_marked, task, cropping) if task and task.target_shapes else None
    for sample, views in previews(dataset, cropping, requests, _SIDE, marked):
        name = dataset.ids[sample].as_py()[-30:]
        tiles += [(view, f"{captions[sample]}: {name}" if captions else name) for view in views]
    return tiles


def checked_destination(sheet: str | Path) -> Path:
    if Path(sheet).suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise UserError(f"--sheet {sheet} must end in .jpg or .png.")
    return check_output(sheet, _KIND, "--sheet")


def write_sheet(path: Path, tiles: list[Tile]) -> None:
    columns = math.ceil(math.sqrt(len(tiles)))
    width, height = (max(image.size[axis] for image, _ in tiles) + _GAP for axis in (0, 1))
    width, height = max(width, _SIDE // 2), height + _CAPTION
    sheet = Image.new("RGB", (columns * width, math.ceil(len(tiles) / columns) * height), "white")
    for position, (image, caption) in enumerate(tiles):
        cell = Image.new("RGB", (width - _GAP, height), "white")
        cell.paste(image, (0, _CAPTION))
        ImageDraw.Draw(cell).text((0, 2), " ".join(caption.split()), "black")
        sheet.paste(cell, (position % columns * width, position // columns * height))
    with replacing(path, _KIND) as partial:
        sheet.save(partial, "PNG" if path.suffix.lower() == ".png" else "JPEG", quality=90)
