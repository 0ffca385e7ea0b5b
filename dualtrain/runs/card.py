"""What run.json says of a run's data."""

from dataclasses import dataclass
from typing import Any

from dualtrain.redaction import redacted_values
from dualtrain.tasks.encoding import Encoding


@dataclass(frozen=True)
class DataCard:
    """What a run learned of its data: enough to recognise it on resume, and to predict without it."""

    encoding: Encoding
    views: int
    packing: dict[str, Any]
    samples: int
    fingerprint: str
    split_fingerprint: str
    bits: int | None = None
    """Of its deepest image, if that is on record."""
    normalisation: dict[str, list[float]] | None = None
    """Of the model's input, if that is on record. It holds even if timm's or a plugin's own changes."""

    @property
    def classes(self) -> list[str]:
        return self.encoding.main.names

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"encoding": self.encoding.to_json(), "packing": redacted_values(self.packing)}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "DataCard":
        fields = {name: value for name, value in content.items() if name != "encoding"}
        return cls(Encoding.from_json(content["encoding"]), **fields)
