"""`dualtrain.predict`."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dualtrain.backends.protocol import Backend
from dualtrain.backends.selection import choose_launcher
from dualtrain.data.dataset import Dataset
from dualtrain.data.framing import Framing
from dualtrain.data.loader import Loader
from dualtrain.data.source import ImageSource
from dualtrain.errors import RunError, UserError
from dualtrain.inference.inputs import RawOptions, open_input
from dualtrain.inference.raw import RawLoader, RawSamples
from dualtrain.inference.trained import TrainedRun
from dualtrain.memory.host import concurrent_reads, usable_cores
from dualtrain.recipe.loading import check
from dualtrain.recipe.schema import Hardware
from dualtrain.reporting.console import say, warn
from dualtrain.reporting.predictions import LEADING_COLUMNS, write_predictions
from dualtrain.training.folder import RunFolder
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
    images: str | Path | None = None,
    image_column: str | None = None,
    roi_masks: str | Path | None = None,
    roi_run: str | Path | None = None,
    backend: str = "auto",
    precision: str = "auto",
    micro_batch: int | None = None,
) -> PredictResult:
    """Write a finished run's predictions for shards, a folder of images, one image, or a table of them.

    Raw images go through the run's own packing steps, so the model sees them as it did in training. `images` and
    `image_column` are as in `pack`. `roi_masks` holds these images' masks, and `roi_run` is where the run that
    finds the regions has moved.
    """
    options = {
        "backend": backend,
        "precision": precision,
        "micro_batch": "auto" if micro_batch is None else micro_batch,
    }
    hardware, trained, destination = check(Hardware, options, "predict"), TrainedRun(str(run)), Path(out).expanduser()
    _check_destination(destination)
    launcher = choose_launcher(hardware)
    source = open_input(trained, str(input), RawOptions(images, image_column, roi_masks, roi_run))
    return launcher.launch(partial(_predict_on, trained, hardware, source, destination))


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


def _predict_on(run: TrainedRun, hardware: Hardware, source: ImageSource, out: Path, backend: Backend) -> PredictResult:
    recipe, card, network = run.recipe, run.card, run.network(backend)
    backend.end_step()
    count = len(source.ids)
    micro_batch = hardware.micro_batch
    if micro_batch == "auto":
        micro_batch = min(recipe.train.norm_group, -(-count // backend.replicas))
    if backend.rank == 0:
        say(f"Predicting {count} images on {backend.replicas} x {backend.description} in {backend.traits.precision}.")
    workers = min(16, max(1, usable_cores() // backend.replicas))
    reads = concurrent_reads(hardware, isinstance(source, Dataset) and source.is_distant)
    loading = {"workers": workers, "reads": reads, "prefetch": max(2, max(2 * workers, reads) // micro_batch)}
    kind: Any = RawLoader if isinstance(source, RawSamples) else Loader
    loader = kind(source, Framing.of(recipe), allocate=backend.staging, warn=warn, **loading)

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
