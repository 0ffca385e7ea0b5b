"""What run.json says of a run's data."""

from dataclasses import dataclass
from typing import Any

from dualtrain.data.labels import Encoding
from dualtrain.data.targets import LabelSpace
from dualtrain.recipe.schema import Recipe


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
    """Of its deepest image. Before version 3 it was not recorded."""

    @property
    def classes(self) -> list[str]:
        return self.encoding.main.names

    @classmethod
    def from_json(cls, content: dict[str, Any], recipe: Recipe) -> "DataCard":
        fields = {name: content[name] for name in ("packing", "samples", "fingerprint", "split_fingerprint")}
        fields["bits"] = content.get("bits")
        if "encoding" in content:
            encoding = content["encoding"]
            # Version 1 has the separator in the recipe alone.
            targets = [{"separator": recipe.task.separator or " "} | target for target in encoding["targets"]]
            return cls(Encoding.from_json(encoding | {"targets": targets}), content["views"], **fields)
        # Some folders of version 1 list only the classes of a multi-class task.
        counts, patches = content["class_counts"], (content["packing"].get("roi") or {}).get("patches") or 1
        target = LabelSpace("multiclass", content["classes"], True, counts, sum(counts))
        return cls(Encoding([target]), patches * (recipe.data.views.count if recipe.data.views else 1), **fields)
