"""metrics.jsonl: one object per logged step or evaluation."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dualtrain.system.atomic import atomically, writing
from dualtrain.system.outputs import move_aside


def nulled(row: dict[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity, which JSON lacks, with null."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}


class MetricsLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.listeners: list[Callable[[dict[str, Any]], None]] = []

    def append(self, row: dict[str, Any]) -> None:
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(nulled(row)) + "\n")
        for listener in self.listeners:
            listener(nulled(row))

    def rows(self) -> list[dict[str, Any]]:
        """The log's rows, without any torn one."""
        whole = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            with suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                if row["step"] >= 0 and row["kind"]:
                    whole.append(row)
        return whole

    def rewind(self, step: int, validated_step: int) -> list[dict[str, Any]]:
        """Drop the rows that a run resumed from this point will write again, and return the others."""
        rows = self.rows()
        kept = [row for row in rows if row["step"] <= (validated_step if row["kind"] == "validation" else step)]
        # The log grows, so it has no checksum. Any whole line that is no row must be a user's.
        whole = self._path.read_bytes().rpartition(b"\n")[0].splitlines() if self._path.exists() else []
        with atomically(self._path) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in kept), encoding="utf-8")
            if len(whole) > len(rows):
                move_aside(self._path)
        return kept
