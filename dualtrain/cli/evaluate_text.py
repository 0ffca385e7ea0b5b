"""`evaluate`'s and `sweep`'s results as text."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dualtrain.units import format_figure

if TYPE_CHECKING:
    from dualtrain.evaluation.bootstrap import Interval
    from dualtrain.evaluation.findings import Evaluation


def evaluate_text(result: "Evaluation", by: str | None) -> str:
    return "\n".join(_lines(result, by))


def aligned_rows(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _lines(result: "Evaluation", by: str | None) -> Iterator[str]:
    runs, names = [*result.runs, *filter(None, [result.blend])], list(result.metrics)
    grouped = f" in {result.groups:,} groups" if result.groups < result.samples else ""
    yield f"{result.samples:,} samples{grouped}. In brackets: 95% intervals.\n"
    yield from aligned_rows([["", *names], *([run.name, *map(_figure, run.metrics.values())] for run in runs)])
    if len(runs) > 1:
        yield f"\nLess the best run, {runs[0].name}:"
        yield from aligned_rows(
            [
                [run.name, *(_figure(gap, "+") for gap in run.difference.values()), _verdict(run.difference[names[0]])]
                for run in runs[1:]
            ]
        )
        yield "The intervals cover the choice of samples. `dualtrain sweep` measures what the seed adds."
    for run in runs if by else ():
        yield f"\n{run.name}:"
        slices = (
            [name or "(blank)", f"{part.samples:,}", *map(_figure, part.metrics.values())]
            for name, part in run.by.items()
        )
        yield from aligned_rows([[by or "", "samples", *names], *slices])
    yield ""
    if blend := result.blend:
        weights = " + ".join(f"{weight:.2f} {name}" for name, weight in blend.weights.items() if weight >= 0.005)
        yield f"The best blend, of {blend.method}: {weights}. It is {'a' if blend.gain else 'no'} clear gain."
    if temperature := result.temperature:
        effect = f"changes the held-out loss by {_figure(temperature.difference, '+')}"
        yield f"A temperature of {temperature.value:.2f} {effect}{'' if temperature.used else ', so none is saved'}."
    if result.threshold is not None:
        tempered = ", after that temperature," if temperature and temperature.used else ""
        yield f"The best threshold{tempered} is {format_figure(result.threshold)}."
    yield from (f"Wrote {path}." for path in (result.path, result.blend_path) if path)


def _figure(interval: "Interval", sign: str = "") -> str:
    def text(value: float) -> str:
        return sign * (value >= 0) + format_figure(value + 0.0)

    if math.isnan(interval.value):
        return "undefined"
    return text(interval.value) + (
        "" if math.isnan(interval.low) else f" [{text(interval.low)}, {text(interval.high)}]"
    )


def _verdict(gap: "Interval") -> str:
    return "a clear difference" if gap.low > 0 or gap.high < 0 else "may be chance"
