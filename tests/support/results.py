"""What a run folder holds, read without dualtrain."""

import csv
import json
from pathlib import Path

from safetensors.torch import load_file


def read_summary(run):
    return json.loads((Path(run) / "summary.json").read_text())


def read_weights(run):
    return load_file(Path(run) / "model.safetensors")


def read_log(run, kind="train"):
    rows = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    return [row for row in rows if row["kind"] == kind]


def read_table(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def largest_difference(weights, others):
    """Over all parameters and buffers. A NaN gives NaN, which is below no limit."""
    assert weights.keys() == others.keys()
    gaps = [(weights[name].double() - others[name].double()).abs().max() for name in weights]
    return gaps[0].new_tensor(gaps).max().item()
