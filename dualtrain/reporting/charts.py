"""Line charts, drawn without pyplot so that a notebook's own figures are left alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#db2777", "#4b5563")


@dataclass(frozen=True)
class Line:
    x: Sequence[float]
    y: Sequence[float]
    colour: str = COLOURS[0]
    dotted: bool = False
    """With a dot at each point."""


def line_chart(lines: Sequence[Line], x_label: str, size: tuple[float, float] = (4.2, 2.7)) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(size)
    axes = figure.add_axes((0.72 / size[0], 0.46 / size[1], 1 - 0.84 / size[0], 1 - 0.64 / size[1]))
    for line in lines:
        faint = not line.dotted and any(other.dotted for other in lines)
        style = "o-" if line.dotted else "-"
        axes.plot(line.x, line.y, style, color=line.colour, markersize=3.5, linewidth=1.4, alpha=0.45 if faint else 1)
    axes.set_xlabel(x_label, fontsize=9)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
