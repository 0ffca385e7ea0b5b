"""The file that `evaluate --save` writes, and that `predict` and `load` take in place of a run."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dualtrain.errors import UserError
from dualtrain.evaluation.blending import Blend
from dualtrain.redaction import redacted
from dualtrain.runs.reading import begun_runs, readable
from dualtrain.system.addresses import absolute, is_remote
from dualtrain.system.outputs import write_text

FORMAT, VERSION = "dualtrain-blend", 1
KIND = "a blend"


@dataclass(frozen=True)
class SavedBlend:
    runs: list[str]
    blend: Blend
    threshold: float | None
    flips: str
    image_size: tuple[int, int] | None


def is_blend(address: str) -> bool:
    """A run is a folder."""
    return not is_remote(address) and Path(address).expanduser().is_file()


def write_blend(path: Path, saved: SavedBlend) -> None:
    """Write a blend, without the runs that have no weight.

    Paths count from the file, so that it can move together with its runs.
    """
    blend, home = saved.blend, path.resolve().parent
    runs = [
        {
            "path": redacted(run) if is_remote(run) else os.path.relpath(absolute(run), home),
            "ids": _identity(run),
            "weight": float(blend.weights[place]),
            "quantiles": None if blend.quantiles is None else blend.quantiles[place].tolist(),
        }
        for place, run in enumerate(saved.runs)
        if blend.weights[place] > 0
    ]
    content = {"format": FORMAT, "version": VERSION, "method": blend.method, "temperature": blend.temperature}
    content |= {"threshold": saved.threshold, "flips": saved.flips, "image_size": saved.image_size, "runs": runs}
    write_text(path, json.dumps(content, ensure_ascii=False) + "\n", KIND)


def read_blend(address: str) -> SavedBlend:
    path = Path(address).expanduser()
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise KeyError("format")
        if content["version"] > VERSION:
            raise UserError(f"{path} was written by a newer dualtrain: upgrade to open it.")
        entries, temperature = content["runs"], float(content["temperature"])
        runs = [_found(each["path"], path) for each in entries]
        identities, weights = [each["ids"] for each in entries], np.array([each["weight"] for each in entries], float)
        quantiles = np.array([each["quantiles"] for each in entries], float) if content["method"] == "ranks" else None
        if not (weights.min() >= 0 and 0 < weights.sum() < np.inf and 0 < temperature < np.inf):
            raise ValueError("weights")
        size = content["image_size"] and tuple(content["image_size"])
        blend = Blend(weights / weights.sum(), quantiles, temperature)
        saved = SavedBlend(runs, blend, content["threshold"], str(content["flips"]), size)
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{path} is neither a run's folder, nor a whole blend from `evaluate --save`.") from None
    for run, identity in zip(runs, identities, strict=True):
        try:
            same = _identity(run) == identity
        except UserError as error:
            raise UserError(f"{path} needs its runs in their places, counted from its own folder. {error}") from None
        if not same:
            raise UserError(f"{run} is another run than the one that {path} was fitted on. Run evaluate --save again.")
    return saved


def _found(run: str, file: Path) -> str:
    return run if is_remote(run) else os.path.normpath(file.resolve().parent / run)


def _identity(address: str) -> list[str | None]:
    return [readable(run, lambda _: []).run_id() for run in begun_runs(address)]
