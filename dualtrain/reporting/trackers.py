"""Where the rows of metrics.jsonl also go: TensorBoard's file, and the tracking services of services.py."""

import importlib.util
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from dualtrain.backends.trackers import tracker_class
from dualtrain.console import warn
from dualtrain.errors import UserError, one_line
from dualtrain.recipe.comparison import learning_settings
from dualtrain.recipe.schema import Recipe
from dualtrain.redaction import redacted_values
from dualtrain.reporting.services import Tracked, open_service
from dualtrain.system.atomic import writing
from dualtrain.system.outputs import Written

Row = dict[str, Any]
TENSORBOARD = "tensorboard"
_RESUMABLE = ("wandb", "mlflow")
_PATIENCE_SECONDS = 60
"""How long the end of a run waits for its services."""


def check_trackers(recipe: Recipe) -> None:
    for name in set(recipe.run.trackers) - {TENSORBOARD}:
        if name not in _RESUMABLE:
            tracker_class(name)
        elif importlib.util.find_spec(name) is None:
            raise UserError(f"run.trackers: {name} is not installed. Run pip install {name}, or remove it.")


class Trackers:
    """All of a run's trackers. `record` is its trackers.jsonl, and `earlier` are the rows from before a resume."""

    def __init__(self, recipe: Recipe, record: Path, earlier: list[Row], validates: bool) -> None:
        names, self._validates = list(dict.fromkeys(recipe.run.trackers)), validates
        self._board = _TensorBoard(record.parent / TENSORBOARD, earlier) if TENSORBOARD in names else None
        run = Tracked(recipe.run.dir, record, redacted_values(learning_settings(recipe)), recipe.hardware.cache_dir)
        if set(names) & set(_RESUMABLE):
            run.begin_record()
        self._senders = [_Sender(name, run) for name in names if name != TENSORBOARD]
        self._held: dict[str, float] = {}
        for row in earlier:
            self._send(row)

    def log(self, row: Row) -> None:
        if self._board is not None:
            self._board.log(row)
        self._send(row)

    def _send(self, row: Row) -> None:
        """A service takes each step once. So an epoch's last step waits for its validation, also over a resume."""
        scalars, self._held = self._held | _scalars(row), {}
        if self._validates and row["kind"] == "train" and float(row["epoch"]).is_integer():
            self._held = scalars
            return
        for sender in self._senders:
            sender.send(row["step"], scalars)

    def close(self, summary: Row | None = None) -> None:
        """Without the content of summary.json, the run counts as failed. Only the first call counts."""
        status = summary["status"] if summary else "failed"
        metrics = summary["metrics"] if summary and status == "finished" else {}
        senders, self._senders, board, self._board = self._senders, [], self._board, None
        for sender in senders:
            sender.finish(status, {f"final/{name}": value for name, value in metrics.items() if value is not None})
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for sender in senders:
            sender.wait_until(deadline)
        if board is not None:
            board.close()


def _scalars(row: Row) -> dict[str, float]:
    return {
        f"{row['kind']}/{name}": value
        for name, value in row.items()
        if name not in ("step", "kind") and value is not None
    }


class _TensorBoard:
    """Its file is written anew on a resume, so that it always equals metrics.jsonl."""

    def __init__(self, folder: Path, earlier: list[Row]) -> None:
        # Not torch's writer, which imports TensorFlow where that is installed; on a TPU VM that takes the TPU.
        from tensorboardX.event_file_writer import EventsWriter

        self._folder = folder
        with writing(folder):
            folder.mkdir(exist_ok=True)
            written = Written(folder.parent)
            for old in filter(written.kind_of, folder.glob("events.out.tfevents.*")):
                written.remove(old)
            others = set(folder.iterdir())
            self._writer = EventsWriter(str(folder.absolute() / "events"))
            for new in set(folder.iterdir()) - others:
                written.note(new, grows=True)
        for row in earlier:
            self.log(row)

    def log(self, row: Row) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in _scalars(row).items()]
        with writing(self._folder):
            self._writer.write_event(Event(step=row["step"], wall_time=time.time(), summary=Summary(value=values)))
            self._writer.flush()

    def close(self) -> None:
        with writing(self._folder):
            self._writer.close()


class _Sender:
    """Talks to a service from a thread of its own, so that one which fails or hangs costs its rows and not the run."""

    def __init__(self, name: str, run: Tracked) -> None:
        self._name, self._run, self._has_failed = name, run, False
        self._steps: SimpleQueue[tuple[int, dict[str, float]] | None] = SimpleQueue()
        self._end: tuple[str, dict[str, float]] = "failed", {}
        if name in _RESUMABLE:
            with suppress(Exception):  # Threads that import at once can deadlock. The thread reports a failure.
                importlib.import_module(name)
        self._thread = threading.Thread(target=self._serve, name=f"dualtrain-{name}", daemon=True)
        self._thread.start()

    def send(self, step: int, scalars: dict[str, float]) -> None:
        if not self._has_failed:
            self._steps.put((step, scalars))

    def finish(self, status: str, scores: dict[str, float]) -> None:
        self._end = status, scores
        self._steps.put(None)

    def wait_until(self, deadline: float) -> None:
        self._thread.join(max(0, deadline - time.monotonic()))
        if self._thread.is_alive():
            warn(f"{self._name} has not taken all rows within {_PATIENCE_SECONDS} s. metrics.jsonl has them.")

    def _serve(self) -> None:
        try:
            service = open_service(self._name, self._run)
            for step, scalars in iter(self._steps.get, None):
                if step > service.last_step:
                    service.log(step, scalars)
            service.finish(*self._end)
        except Exception as error:
            self._has_failed = True
            warn(f"Going on without {self._name}, which failed: {one_line(error)}.")
