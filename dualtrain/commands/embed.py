"""`dualtrain.embed`, and the file that it writes."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dualtrain.backends.protocol import Backend
from dualtrain.backends.selection import choose_launcher
from dualtrain.data.dataset import Dataset
from dualtrain.errors import UserError
from dualtrain.inference.ensemble import Ensemble, scoring_hardware
from dualtrain.inference.inputs import RawOptions
from dualtrain.inference.trained import Backbone, Member, TrainedRun
from dualtrain.plugins import Plugins, load_plugins, with_plugins
from dualtrain.recipe.loading import Overrides, RecipeLike, is_recipe, load_recipe
from dualtrain.recipe.schema import Hardware
from dualtrain.storage.atomic import replacing
from dualtrain.storage.outputs import check_output
from dualtrain.training.job import open_dataset
from dualtrain.training.machines import on_writer

FORMAT, VERSION = b"dualtrain-features", 1


@dataclass(frozen=True)
class Features:
    path: Path
    ids: list[str]
    values: np.ndarray
    """float32 [ids, features]. An unreadable image's are zeros."""
    readable: np.ndarray


def embed(
    model: RecipeLike,
    out: str | Path,
    overrides: Overrides = (),
    *,
    input: str | Path | None = None,
    images: str | Path | None = None,
    image_column: str | None = None,
    roi_masks: str | Path | None = None,
    roi_run: str | Path | None = None,
    table: str | Path | None = None,
    flips: str = "none",
    plugins: Plugins = (),
    backend: str = "auto",
    precision: str = "auto",
    micro_batch: int | None = None,
) -> Features:
    """Write the features of a finished run, or of a recipe's untrained backbone, as Parquet.

    `input` is as in `predict`. By default it is the data of the run or recipe.
    """
    hardware, files = scoring_hardware(backend, precision, micro_batch, "embed"), load_plugins(plugins)
    path = check_output(out, "features", lambda _: _version(Path(out).expanduser()) is not None)
    member: Member
    if is_recipe(model):
        recipe = load_recipe(model, overrides)
        own = open_dataset(recipe)
        member = Backbone.of("The recipe", recipe, own.packing, own.shapes.views)
    elif overrides:
        raise UserError("Overrides apply to a recipe, not to a finished run.")
    else:
        member = TrainedRun(str(model))
    source = str(input) if input else own if is_recipe(model) else Dataset(member.recipe.data)
    launcher = choose_launcher(hardware)
    ensemble = Ensemble.on([member], source, RawOptions(images, image_column, roi_masks, roi_run, table), flips)
    launcher.launch(partial(with_plugins, files, partial(_embed_on, ensemble, hardware, path)))
    return read_features(path)


def _embed_on(ensemble: Ensemble, hardware: Hardware, path: Path, backend: Backend) -> None:
    outputs = ensemble.outputs(hardware, backend, features=True)

    def write() -> None:
        values = np.where(outputs.readable[:, None], outputs.values[0], 0)
        features = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        columns = {"id": ensemble.source.ids, "readable": outputs.readable, "features": features}
        with replacing(path) as partial_path:
            pq.write_table(pa.table(columns, metadata={b"format": FORMAT, b"version": str(VERSION)}), partial_path)

    on_writer(backend, write)


def read_features(file: str | Path) -> Features:
    path = Path(file).expanduser()
    if (version := _version(path)) is None:
        raise UserError(f"{path} is missing, or is not a file of `dualtrain embed`.")
    if version > VERSION:
        raise UserError(f"{path} was written by a newer dualtrain: upgrade to open it.")
    table = pq.read_table(path)
    values = table["features"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    return Features(path, table["id"].to_pylist(), values, table["readable"].to_numpy())


def _version(path: Path) -> int | None:
    try:
        metadata = pq.read_schema(path).metadata or {}
    except (OSError, pa.ArrowException):
        return None
    return int(metadata[b"version"]) if metadata.get(b"format") == FORMAT else None
