"""The predictions table: `id`, `prediction`, then one score per class."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dualtrain.atomic import replacing
from dualtrain.reporting.console import warn

LEADING_COLUMNS = ("id", "prediction")
# A leading sign alone is left as it is, since -1 is a common label and -x7Q a common id.
_FORMULA = re.compile(r"\s*(=|[-+@].*[(|!])", re.DOTALL)


def write_predictions(path: Path, ids: Sequence[str], classes: Sequence[str], scores: np.ndarray) -> None:
    formulas = {text for text in (*ids, *classes) if _FORMULA.match(text)}
    if formulas:
        warn(f"{path} has a ' before {len(formulas)} text(s) that a spreadsheet would run, such as {min(formulas)}")
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*LEADING_COLUMNS, *(f"score_{name}" for name in classes)])
        for identifier, row in zip(ids, scores, strict=True):
            texts = (f"'{text}" if text in formulas else text for text in (identifier, classes[row.argmax()]))
            writer.writerow([*texts, *(f"{score:.6g}" for score in row)])
