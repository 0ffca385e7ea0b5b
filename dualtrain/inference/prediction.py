"""`dualtrain.predict`."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file

from dualtrain.backends.protocol import Backend
from dualtrain.backends.selection import choose_launcher
from dualtrain.data.files import ImageFiles
from dualtrain.data.framing import Framing
from dualtrain.data.images import Packing
from dualtrain.data.loader import Loader
from dualtrain.data.shards import ShardSet, is_shard_set
from dualtrain.data.source import ImageSource
from dualtrain.errors import RunError, UserError
from dualtrain.memory.host import usable_cores
from dualtrain.models.build import build_model, check_model
from dualtrain.models.network import Network, place_model
from dualtrain.recipe.loading import check
from dualtrain.recipe.schema import Hardware, Recipe
from dualtrain.reporting.console import say, warn
from dualtrain.reporting.predictions import LEADING_COLUMNS, write_predictions
from dualtrain.training.folder import DataCard, RunFolder
from dualtrain.training.scoring import score
from dualtrain.training.stopping import Vote


@dataclass(frozen=True)
class PredictResult:
    path: Path
    samples: int
    unreadable: list[str]
    """The ids whose row holds the training set's class shares in place of the model's scores."""


def predict(
    run: str | Path,
    input: str | Path,
    out: str | Path,
    *,
    backend: str = "auto",
    precision: str = "auto",
    micro_batch: int | None = None,
) -> PredictResult:
    """Write a finished run's predictions for a shard set, a folder of images or one image.

    Raw images go through the run's own packing steps, so the model sees them as it did in training.
    """
    folder, images, destination = RunFolder(run), Path(input).expanduser(), Path(out).expanduser()
    options = {
        "backend": backend,
        "precision": precision,
        "micro_batch": "auto" if micro_batch is None else micro_batch,
    }
    hardware, card = check(Hardware, options, "predict"), folder.card()
    if not folder.weights_file.is_file():
        raise UserError(f"{folder.path} has no {folder.weights_file.name} yet. Run train again to finish it.")
    _check_destination(destination)
    launcher = choose_launcher(hardware)
    packing = Packing.from_json(card.packing)
    source: ImageSource = ShardSet(images) if is_shard_set(images) else ImageFiles(images, packing)
    recipe = folder.recipe().model_copy(update={"hardware": hardware})
    # A run folder may be someone else's, and its recipe must not make timm open other files.
    check_model(recipe.model.model_copy(update={"pretrained": False}))
    return launcher.launch(partial(_predict_on, folder, recipe, card, source, destination))


def _check_destination(path: Path) -> None:
    if path.is_dir():
        raise UserError(f"--out {path} is a folder: name a CSV file.")
    neighbour = RunFolder(path.parent)
    if neighbour.is_run() and path in neighbour.results:
        raise UserError(f"--out {path} belongs to a run: choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            with path.open("rb") as file:
                start = file.read(100)
            if start and not start.startswith(f"{','.join(LEADING_COLUMNS)},score_".encode()):
                raise UserError(f"--out {path} exists and holds no predictions: choose another name.")
    except OSError as error:
        raise UserError(f"Can't write --out {path}: {error.strerror}.") from None


def _predict_on(
    folder: RunFolder, recipe: Recipe, card: DataCard, source: ImageSource, out: Path, backend: Backend
) -> PredictResult:
    model = build_model(recipe.model, len(card.classes), recipe.train.image_size)
    try:
        model.load_state_dict(load_file(folder.weights_file))
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"{folder.weights_file} is damaged or not this run's: {error}") from None
    network = Network(place_model(model, backend), recipe.train.image_size, backend)
    backend.end_step()
    count = len(source.ids)
    micro_batch = recipe.hardware.micro_batch
    if micro_batch == "auto":
        micro_batch = min(recipe.train.norm_group, -(-count // backend.replicas))
    if backend.rank == 0:
        say(f"Predicting {count} images on {backend.replicas} x {backend.description} in {backend.traits.precision}.")
    workers = min(16, max(1, usable_cores() // backend.replicas))
    prefetch = max(2, 2 * workers // micro_batch)
    loader = Loader(source, Framing.of(recipe), workers=workers, prefetch=prefetch, allocate=backend.staging, warn=warn)

    def ballot() -> list[float]:
        return [float(vote is Vote.SIGNAL and backend.interrupted()) for vote in Vote]

    with closing(loader):
        scores = score(network, backend, loader, np.arange(count), ballot, bool, micro_batch)
    if scores is None:
        raise RunError(f"Interrupted: {out} was not written.")
    if not scores.readable.any():
        raise UserError(f"None of the {count} images is readable, so {out} was not written.")
    ids = source.ids.to_pylist()
    if len(broken := np.flatnonzero(scores.readable & ~np.isfinite(scores.logits).all(1))):
        raise RunError(
            f"The scores of {len(broken)} images, such as {ids[broken[0]]}, are not finite in "
            f"{backend.traits.precision}, so {out} was not written. Try --precision fp32."
        )
    if backend.rank == 0:
        write_predictions(out, ids, card.classes, scores.probabilities(card.class_counts))
    return PredictResult(out, count, [ids[index] for index in np.flatnonzero(~scores.readable)])
