"""A race's results as a Markdown table: each figure is a median with its range."""

import statistics
from collections.abc import Iterator

from benchmarks.race.heat import Result
from benchmarks.race.turns import Standings

_COLUMNS = {
    "Images/s": ("images_per_second", 1),
    "First step, s": ("first_step_seconds", 1),
    "Whole run, s": ("seconds", 1),
    "Device, GB": ("device_gb", 2),
    "Host, GB": ("host_gb", 2),
    "Accuracy": ("accuracy", 3),
}


def table(standings: Standings, limit: float | None, repeats: int) -> Iterator[str]:
    yield f"| Contestant | Turns | {' | '.join(_COLUMNS)} |\n|{'---|' * (len(_COLUMNS) + 2)}"
    if limit is not None:
        yield f"| limit | | {limit:.1f} |{' |' * (len(_COLUMNS) - 1)}"
    for name, turns in standings.results.items():
        if turns:
            cells = [spread([getattr(turn, key) for turn in turns], digits) for key, digits in _COLUMNS.values()]
            yield f"| {name}{_ways(turns)} | {len(turns)} | {' | '.join(cells)} |"
    yield ""
    lacking = {name: repeats - len(turns) for name, turns in standings.results.items() if name not in standings.failed}
    if unfit := [f"{name} ({count} of {repeats} turns)" for name, count in lacking.items() if count]:
        yield f"Did not fit the budget: {', '.join(unfit)}. Another call reuses the compiled code."
    if standings.failed:
        yield f"Failed: {', '.join(standings.failed)}."


def spread(values: list[float | None], digits: int) -> str:
    if None in values:
        return ""
    median = f"{statistics.median(values):.{digits}f}"
    return median if len(values) == 1 else f"{median} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def _ways(turns: list[Result]) -> str:
    taken = dict.fromkeys(turn.ways for turn in turns if turn.ways)
    return f" ({'; '.join(taken)})" if taken else ""
