"""The file of features that `embed` writes and `probe` reads."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dualtrain.dataframes import Tabular
from dualtrain.errors import UserError
from dualtrain.migrations import migrate_features
from dualtrain.system.outputs import replacing

FORMAT, VERSION = b"dualtrain-features", 2
KIND = "features"


@dataclass(frozen=True)
class Features(Tabular):
    """One feature vector for each sample, as `embed` writes them."""

    path: Path
    ids: list[str]
    values: np.ndarray
    """float32 [ids, features]. An unreadable image's are NaN."""
    readable: np.ndarray
    trained_on: np.ndarray
    """Whether the weights that gave a sample's features were trained on it, on its patient or on a copy."""

    @property
    def unreadable(self) -> list[str]:
        """The ids of the samples that could not be read."""
        return [self.ids[row] for row in np.flatnonzero(~self.readable)]

    def to_arrow(self) -> pa.Table:
        return _table(pa.array(self.ids), self.values, self.readable, self.trained_on)


def _table(ids: pa.Array, values: np.ndarray, readable: np.ndarray, trained_on: np.ndarray) -> pa.Table:
    features = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    columns = {"id": ids, "readable": readable, "trained_on": trained_on, "features": features}
    return pa.table(columns, metadata={b"format": FORMAT, b"version": str(VERSION)})


def write_features(path: Path, ids: pa.Array, values: np.ndarray, readable: np.ndarray, trained_on: np.ndarray) -> None:
    with replacing(path, KIND) as partial_path:
        pq.write_table(_table(ids, values, readable, trained_on), partial_path)


def read_features(file: str | Path) -> Features:
    path = Path(file).expanduser()
    if (version := _version(path)) is None:
        raise UserError(f"{path} is missing, or is not a file of `dualtrain embed`.")
    if version > VERSION:
        raise UserError(f"{path} was written by a newer dualtrain: upgrade to open it.")
    table = migrate_features(pq.read_table(path))
    values = table["features"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    return Features(path, table["id"].to_pylist(), values, table["readable"].to_numpy(), table["trained_on"].to_numpy())


def _version(path: Path) -> int | None:
    try:
        metadata = pq.read_schema(path).metadata or {}
    except (OSError, pa.ArrowException):
        return None
    return int(metadata[b"version"]) if metadata.get(b"format") == FORMAT else None
