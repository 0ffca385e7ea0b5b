"""A sweep's one table, for the terminal, the page and a spreadsheet."""

import math
from dataclasses import dataclass
from typing import Any

from dualtrain.units import format_figure


@dataclass(frozen=True)
class Standing:
    title: str
    values: dict[str, Any]
    runs: list[str]
    """The folders of the seeds that have finished."""
    scores: list[float]
    """Their first metric."""
    mean: float
    spread: float
    """The standard deviation between them."""
    difference: float
    """The mean less the best setting's."""
    margin: float
    """A difference below this may be the seeds' noise."""
    verdict: str
    """One of `best`, `worse`, `within noise`, `noise unknown`, `other samples`, `stopped early`, `diverged`,
    `undefined` and `unfinished`."""
    halfway: float
    """The mean by which a halved sweep ranked it."""


@dataclass(frozen=True)
class Standings:
    metric: str
    rows: list[Standing]
    """The best first."""
    noise: float
    """The standard deviation between the seeds of one setting."""
    cross_fitted: float
    """What to expect of the best setting, whose own mean is flattered by its being picked. NaN if that is unknown."""

    @property
    def cells(self) -> list[list[str]]:
        header = ["Setting", "Seeds", self.metric, "Spread", "Less the best", "Margin", "Halfway", "Cross-fitted"]
        table = [[*header, "Verdict"]]
        for row in self.rows:
            cross_fitted = self.cross_fitted if row.verdict == "best" else math.nan
            figures = (row.mean, row.spread, row.difference, row.margin, row.halfway, cross_fitted)
            texts = ["" if math.isnan(value) else format_figure(value) for value in figures]
            table.append([row.title, str(len(row.scores)), *texts, row.verdict])
        return [
            [cell for cell, column in zip(row, zip(*table, strict=True), strict=True) if any(column[1:])]
            for row in table
        ]

    @property
    def conclusion(self) -> str:
        noise = "No setting has finished with two seeds, so a difference can't be told from noise."
        if not math.isnan(self.noise):
            noise = (
                f"The seed alone moves {self.metric} by {format_figure(self.noise)}, as a standard deviation. A "
                "difference beyond its margin is larger than that noise, at 95%."
            )
        if math.isnan(self.cross_fitted):
            return noise
        return (
            f"{noise} Picking the best setting gives {format_figure(self.cross_fitted)} on samples that had no say in "
            "the pick: that is the figure to report."
        )
