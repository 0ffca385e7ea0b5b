"""Where the rows of metrics.jsonl also go: TensorBoard, and accelerate's trackers."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from dualtrain.backends.trackers import start_tracker, tracker_class
from dualtrain.console import warn
from dualtrain.recipe.comparison import learning_settings
from dualtrain.recipe.schema import Recipe
from dualtrain.system.atomic import writing
from dualtrain.system.outputs import Written

Row = dict[str, Any]
TENSORBOARD = "tensorboard"


def check_trackers(recipe: Recipe) -> None:
    for name in set(recipe.run.trackers) - {TENSORBOARD}:
        tracker_class(name)


@contextmanager
def open_trackers(recipe: Recipe, folder: Path, earlier: list[Row]) -> Iterator[list[Callable[[Row], None]]]:
    """`earlier` are the rows from before a resume."""
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                closing(
                    _TensorBoard(folder / TENSORBOARD, earlier) if name == TENSORBOARD else _Other(name, recipe, folder)
                )
            ).log
            for name in dict.fromkeys(recipe.run.trackers)
        ]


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


class _Other:
    """A service that fails costs its own rows, not the run."""

    def __init__(self, name: str, recipe: Recipe, folder: Path) -> None:
        self._name, self._tracker = name, None
        settings = {key: str(value) for key, value in learning_settings(recipe).items()}
        self._tracker = self._guarded(partial(start_tracker, name, folder, settings))

    def log(self, row: Row) -> None:
        if self._tracker is not None:
            self._guarded(partial(self._tracker.log, _scalars(row), step=row["step"]))

    def close(self) -> None:
        if self._tracker is not None:
            self._guarded(self._tracker.finish)

    def _guarded(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:
            self._tracker = None
            warn(f"Going on without {self._name}, which failed: {type(error).__name__}: {error}")
            return None
