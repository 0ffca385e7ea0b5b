"""The file of pseudo-labels: each fold's scores of some unlabelled samples, and what that fold was trained on."""

import base64
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dualtrain.errors import UserError
from dualtrain.system.outputs import replacing
from dualtrain.system.transfer import read_file

FORMAT, VERSION = "dualtrain-pseudo-labels", 1
KIND = "pseudo-labels"


@dataclass(frozen=True)
class Teacher:
    """One trained model's part of the file."""

    scores: np.ndarray
    """[samples, names], with NaN for a sample that it could not read."""
    lineage: pa.Table
    """As `lineage_table` gives it."""


@dataclass(frozen=True)
class PseudoLabels:
    ids: pa.Array
    names: list[str]
    """What the scores stand for."""
    source: str
    """The fingerprint of the shards that hold the samples."""
    teachers: list[Teacher]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(each.scores.tobytes() for each in self.teachers)).hexdigest()

    def write(self, path: Path) -> None:
        columns = {
            f"scores_{number}": pa.FixedSizeListArray.from_arrays(each.scores.ravel(), len(self.names))
            for number, each in enumerate(self.teachers)
        }
        about = {"format": FORMAT, "version": VERSION, "names": self.names, "source": self.source}
        about["lineages"] = [_as_text(each.lineage) for each in self.teachers]
        table = pa.table({"id": self.ids, **columns}, metadata={"dualtrain": json.dumps(about)})
        with replacing(path, KIND) as partial:
            pq.write_table(table, partial, write_page_checksum=True)

    @classmethod
    def read(cls, address: str) -> "PseudoLabels":
        try:
            table = pq.read_table(pa.BufferReader(read_file(address)), page_checksum_verification=True)
            about = json.loads(table.schema.metadata[b"dualtrain"])
            if about["format"] != FORMAT:
                raise KeyError("format")
            if about["version"] > VERSION:
                raise UserError(f"{address} was written by a newer dualtrain: upgrade to open it.")
            teachers = [
                Teacher(
                    table[f"scores_{number}"].combine_chunks().flatten().to_numpy().reshape(len(table), -1),
                    pq.read_table(pa.BufferReader(base64.b64decode(lineage))),
                )
                for number, lineage in enumerate(about["lineages"])
            ]
            return cls(table["id"].combine_chunks(), about["names"], about["source"], teachers)
        except (OSError, KeyError, TypeError, ValueError, pa.ArrowException):
            raise UserError(
                f"pseudo_labels: {address} is missing or damaged, or `dualtrain pseudo-label` did not write it. Run "
                "that command again."
            ) from None


def _as_text(table: pa.Table) -> str:
    pq.write_table(table, stream := pa.BufferOutputStream(), use_dictionary=False)
    return base64.b64encode(stream.getvalue().to_pybytes()).decode()
