"""The errors of the default recipe on six public sets, beside those of release 0.1.0 and of fastai's `fine_tune`.

    python -m benchmarks.defaults REPOSITORIES WORK [PART ...] --release CHECKOUT

REPOSITORIES holds clones of the repositories in sets.py, and CHECKOUT is dualtrain 0.1.0 (commit ae13d9b). Each run's
result is kept in WORK, so the same command goes on where it stopped. Exits with 1 if a target is missed or unmeasured.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.defaults import tables
from benchmarks.defaults.sets import SETS, Scale, prepare
from benchmarks.defaults.tables import FAMILIES, FAMILY_EPOCHS, RATE_FACTORS, Results

PARTS = ("release", "defaults", "families", "fastai")


class Queue:
    def __init__(self, work: Path, seeds: int, family_sets: list[str]) -> None:
        self.results, self._data, self._family_sets = Results(work / "results"), work / "data", family_sets
        self._runs = [(name, seed) for seed in range(seeds) for name in SETS]

    def release(self) -> None:
        from benchmarks.defaults.with_dualtrain import run

        for name, seed in self._runs:
            self._once(name, "release", seed, partial(run, self._data / name, seed))

    def defaults(self) -> None:
        """With as many epochs as the release's arithmetic allows."""
        from benchmarks.defaults.with_dualtrain import run

        for name, seed in self._runs:
            first = self.results.get(name, "defaults", 0)
            length = {"overrides": [f"train.epochs={first['recipe']['train']['epochs']}"]} if first else {}
            self._once(name, "defaults", seed, partial(run, self._data / name, seed, **length or self._budget(name)))

    def families(self) -> None:
        """Only the model's name changes. Where the backbone's rate is varied, the head keeps about its own."""
        from benchmarks.defaults.with_dualtrain import run

        for name in self._family_sets:
            for model in FAMILIES:
                keys = [f"model.name={model}", f"train.epochs={FAMILY_EPOCHS}"]
                chosen = self._once(name, f"{model}-x1", 0, partial(run, self._data / name, 0, keys))["recipe"]["train"]
                for label, factor in RATE_FACTORS.items():
                    head = round(chosen["lr_scale"]["head"] / factor)
                    rates = [f"train.lr={chosen['lr'] * factor:.3g}", f"train.lr_scale.head={head}"]
                    self._once(name, f"{model}-{label}", 0, partial(run, self._data / name, 0, keys + rates))

    def fastai(self) -> None:
        from benchmarks.defaults.with_fastai import run

        for name, seed in self._runs:
            like = self._earlier(name, "defaults")["recipe"]
            self._once(name, "fastai", seed, partial(run, self._data / name, seed, like, **self._budget(name)))

    def _budget(self, name: str) -> dict[str, float]:
        return {"budget": self._earlier(name, "release")["flops"]}

    def _earlier(self, name: str, part: str) -> dict[str, Any]:
        return self.results.get(name, part, 0) or sys.exit(f"Run the part {part} first.")

    def _once(self, name: str, contestant: str, seed: int, run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if (result := self.results.get(name, contestant, seed)) is None:
            result = run()
            self.results.path(name, contestant, seed).write_text(json.dumps(result), encoding="utf-8")
            print(f"{name}, {contestant}, seed {seed}: error {result['error']:.3f}", flush=True)
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repositories", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"of {', '.join(PARTS)}; `none` only prints the tables")
    parser.add_argument("--release", type=Path, help="a checkout of 0.1.0, for the part release")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--family-sets", nargs="+", choices=SETS, default=["clothing"])
    for name, default in vars(Scale()).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--inside-release", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - {*PARTS, "none"}:
        parser.error(f"there is no part {min(unknown)}")
    scale = Scale(options.side, options.train, options.test)
    work = options.work / str(scale)
    for name in SETS:
        prepare(name, options.repositories, work / "data" / name, scale)
    queue = Queue(work, options.seeds, options.family_sets)
    if options.inside_release:
        return queue.release()
    for part in options.parts:
        if part == "release":
            _run_inside(options.release or parser.error("the part release needs --release"))
        elif part != "none":
            getattr(queue, part)()
    misses = [
        *tables.contest(queue.results, options.seeds),
        *tables.families(queue.results, options.family_sets, scale),
    ]
    sys.exit("\n".join(misses) or None)


def _run_inside(checkout: Path) -> None:
    """Run this command again, in a Python that imports the release's dualtrain."""
    if not (checkout / "dualtrain").is_dir():
        sys.exit(f"{checkout} is not a checkout of dualtrain.")
    places = [str(checkout.resolve()), str(Path(__file__).parents[2])]
    start = f"import sys; sys.path[:0] = {places!r}; from benchmarks.defaults.__main__ import main; main()"
    subprocess.run([sys.executable, "-c", start, *sys.argv[1:], "--inside-release"], check=True)


if __name__ == "__main__":
    main()
