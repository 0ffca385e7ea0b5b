"""The contestants' runs, in interleaved turns, for as long as the time lasts."""

import sys
import tempfile
import time
from dataclasses import dataclass, field, replace

from benchmarks.race.contestants import Contestant
from benchmarks.race.heat import Heat, Result, measure
from benchmarks.race.processes import Failed, OutOfTime


@dataclass
class Standings:
    results: dict[str, list[Result]]
    """A contestant that failed has none, and one that ran out of time has fewer than the others."""
    failed: list[str] = field(default_factory=list)


def race(first: Heat, contestants: dict[str, Contestant], repeats: int, deadline: float) -> Standings:
    """A lack of time leaves out the last contestants. Otherwise turns alternate, so that drift favours nobody."""
    standings = Standings({name: [] for name in contestants})
    for turn in range(repeats):
        fits = time.time() + sum(turns[-1].seconds for turns in standings.results.values() if turns) < deadline
        for name in list(contestants)[:: -1 if turn % 2 and fits else 1]:
            earlier = standings.results[name]
            least = earlier[-1].seconds - earlier[-1].first_step_seconds if earlier else 0  # Its start may shorten.
            if name in standings.failed or time.time() + least > deadline:
                continue
            try:
                result = _run(replace(first, seed=turn), contestants[name], deadline)
            except OutOfTime as error:
                if error.args:
                    print(f"{name} was cut short. It had said: {error}", file=sys.stderr, flush=True)
                continue
            except Failed as error:
                print(f"{name} failed: {error}", flush=True)
                standings.failed.append(name)
                earlier.clear()
                continue
            earlier.append(result)
            print(f"{name}: {_describe(result)}", file=sys.stderr, flush=True)
            if result.verdicts and len(earlier) == 1:
                print(*result.verdicts, sep="\n", file=sys.stderr, flush=True)
    return standings


def _run(heat: Heat, contestant: Contestant, deadline: float) -> Result:
    with tempfile.TemporaryDirectory() as out:
        heat = replace(heat, out=out)
        return measure(heat, contestant.commands(heat), deadline)


def _describe(result: Result) -> str:
    return (
        f"{result.images_per_second:.1f} images/s, first step after {result.first_step_seconds:.1f} s, "
        f"whole run {result.seconds:.1f} s" + (f" ({result.ways})" if result.ways else "")
    )
