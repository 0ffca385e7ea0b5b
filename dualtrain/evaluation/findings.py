"""What `evaluate` returns."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from dualtrain.dataframes import Tabular
from dualtrain.evaluation.bootstrap import Interval
from dualtrain.redaction import redacted_values


@dataclass(frozen=True)
class Slice:
    samples: int
    metrics: dict[str, Interval]


@dataclass(frozen=True)
class RunScore:
    name: str
    metrics: dict[str, Interval]
    difference: dict[str, Interval]
    """This one's less the best run's, in the same draws."""
    by: dict[str, Slice]


@dataclass(frozen=True)
class BlendScore(RunScore):
    """A blend's weights, and its metrics on samples that those were not fitted on."""

    method: str
    weights: dict[str, float]
    gain: bool
    """Whether it is clearly better, by the first metric, than the best run and than a constant guess."""


@dataclass(frozen=True)
class Temperature:
    value: float
    loss: Interval
    """With it, on samples that it was not fitted on."""
    difference: Interval
    """That loss less the one without it."""
    used: bool
    """Whether a saved blend holds it."""


@dataclass(frozen=True)
class Evaluation(Tabular):
    """The metrics that `evaluate` found, with their 95% intervals."""

    samples: int
    groups: int
    runs: list[RunScore]
    """The best first."""
    blend: BlendScore | None
    temperature: Temperature | None
    """Of the blend, or of a lone run."""
    threshold: float | None
    """Likewise: the one with the best F1 or MAP@5 on all samples, after any temperature that is used."""
    path: Path | None = None
    blend_path: Path | None = None
    rows: pa.Table | None = field(default=None, repr=False)
    unreadable: list[str] = field(default_factory=list)
    """The ids of the samples that could not be read, and that no figure counts."""

    @property
    def metrics(self) -> dict[str, Interval]:
        """The best run's."""
        return self.runs[0].metrics

    def to_json(self) -> dict[str, Any]:
        content = asdict(replace(self, rows=None))
        del content["rows"]
        best = content["runs"][0]
        return redacted_values(_plain({"best": best["name"], "metrics": best["metrics"], "by": best["by"], **content}))

    def to_arrow(self) -> pa.Table:
        """One row for each run, slice and metric."""
        return pa.Table.from_pylist(list(self._figures()))

    def _figures(self) -> Iterator[dict[str, Any]]:
        for run in filter(None, [*self.runs, self.blend]):
            for by, part in [(None, Slice(self.samples, run.metrics)), *run.by.items()]:
                for name, interval in part.metrics.items():
                    gap = run.difference[name] if by is None else Interval(math.nan, math.nan, math.nan)
                    yield (
                        {"run": run.name, "by": by, "samples": part.samples, "metric": name}
                        | asdict(interval)
                        | {"difference": gap.value, "difference_low": gap.low, "difference_high": gap.high}
                    )


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
