"""Checkpoints: one safetensors file each, written in the background and checked when read."""

import json
import math
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dualtrain.console import warn
from dualtrain.errors import UserError
from dualtrain.migrations import migrate_checkpoint
from dualtrain.runs.folder import RunFolder, list_checkpoints
from dualtrain.system.outputs import Written
from dualtrain.units import format_bytes

FORMAT, VERSION = "dualtrain-checkpoint", 4
_ASSUMED_BYTES_PER_SECOND = 100e6


@dataclass(frozen=True)
class Snapshot:
    """A state with nothing in it that depends on the backend or the number of replicas."""

    tensors: dict[str, Tensor]
    outline: dict[str, Any]

    @property
    def scores(self) -> np.ndarray | None:
        """The cross-fitted validation scores, if it has any."""
        return self.tensors["scores"].numpy().view(self.outline["scores"]).copy() if "scores" in self.tensors else None

    def with_scores(self, scores: np.ndarray | None) -> "Snapshot":
        """Add the scores as int32, since they reach the other replicas by way of a device that may lack float64."""
        if scores is None:
            return self
        words = torch.from_numpy(scores.copy().view(np.int32))
        return Snapshot(self.tensors | {"scores": words}, self.outline | {"scores": scores.dtype.name})


def checksum(tensors: dict[str, Tensor], text: str = "") -> int:
    value = zlib.crc32(text.encode())
    for name in sorted(tensors):
        value = zlib.crc32(f"{name}{list(tensors[name].shape)}{tensors[name].dtype}".encode(), value)
        value = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, value)
    return value


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str], run: Path) -> None:
    """`run` is the run's folder."""
    with Written(run).replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file(tensors, partial, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask.


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A safetensors file with its metadata. Raises ValueError if it is not whole."""
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(str(error)) from error
    except OSError as error:
        # Not damage: the file may be whole, and a damaged checkpoint is deleted by the next save.
        raise UserError(f"Can't read {path} ({error}). Mend that, or remove it to use the one before.") from None


def read_checkpoint(path: Path, run_id: str | None = None) -> Snapshot:
    """Read a checkpoint. Raises ValueError if it is damaged, and UserError if it is not of the run `run_id`."""
    tensors, metadata = read_tensors(path)
    try:
        if metadata.get("format") == FORMAT and int(metadata["version"]) > VERSION:
            raise UserError(f"{path} was written by a newer dualtrain: upgrade to resume it.")
        if int(metadata["checksum"]) != checksum(tensors, metadata["outline"]):
            raise ValueError("its checksum does not match")
    except KeyError as error:
        raise ValueError(f"it has no {error}") from error
    if run_id and metadata.get("run", run_id) != run_id:
        raise UserError(f"{path} is another run's checkpoint. Move it away.")
    return Snapshot(tensors, migrate_checkpoint(json.loads(metadata["outline"])))


def read_newest(folder: Path, run_id: str | None = None) -> Snapshot | None:
    paths = list(list_checkpoints(folder).values())
    for path in reversed(paths):
        try:
            return read_checkpoint(path, run_id)
        except ValueError as error:
            warn(f"{path} is damaged ({error}); trying the one before it.")
    if paths:
        raise UserError(f"Every checkpoint in {folder} is damaged. Remove them to train from the start.")
    return None


def steps_to_extend_from(folder: Path, last: float = math.inf) -> list[int]:
    """The checkpoints that a longer run would go on with: the newest from before the decay, after its best one."""
    present = {step: path for step, path in list_checkpoints(folder).items() if step <= last}
    for step, path in reversed(present.items()):
        with suppress(SafetensorError, OSError, KeyError, TypeError, ValueError), safe_open(path, "pt") as file:
            outline = migrate_checkpoint(json.loads(file.metadata()["outline"]))
            if outline["before_decay"]:
                return sorted({outline["progress"]["best_step"], step} & present.keys())
    return []


def copy_unmarked(path: Path, folder: RunFolder) -> None:
    """Copy a checkpoint into a run without the mark of its own run, since a run of another length shares it."""
    with suppress(ValueError):  # A damaged best checkpoint is reported if it is ever needed.
        tensors, metadata = read_tensors(path)
        metadata.pop("run", None)
        save_tensors(folder.checkpoints / path.name, tensors, metadata, folder.path)


class CheckpointWriter:
    def __init__(
        self,
        folder: Path,
        keep: int,
        interval_seconds: float,
        state_bytes: int,
        publish: Callable[[], None] = lambda: None,
        run_id: str = "",
        more_metadata: Callable[[], dict[str, str]] = dict,
    ) -> None:
        self._publish, self._run_id, self._more_metadata = publish, run_id, more_metadata
        self._folder, self._keep, self._interval_seconds = folder, keep, interval_seconds
        self._state_bytes = state_bytes
        self.save_seconds = state_bytes / _ASSUMED_BYTES_PER_SECOND
        """How long a save takes: assumed at first, then the longest seen."""
        self._last_saved = time.monotonic()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="dualtrain-checkpoints")
        self._pending: Future[None] | None = None

    def check_space(self) -> None:
        # The recent ones, the best, two from before the decay, and the one being written. Final weights come on top.
        count = self._keep + 4
        needed = (max(1, count - len(list_checkpoints(self._folder))) + 0.5) * self._state_bytes
        free = shutil.disk_usage(self._folder.parent).free
        if needed > free:
            raise UserError(
                f"{self._folder.parent} has {format_bytes(free)} free, and checkpoints need "
                f"{format_bytes(needed)}. Free some space, move run.dir, or lower run.keep_checkpoints."
            )

    def due(self) -> bool:
        """Whether a checkpoint is due. It also raises the error of a write that has failed in the background."""
        if self._pending is not None and not self._pending.done():
            return False
        self.wait()
        return time.monotonic() - self._last_saved >= self._interval_seconds

    def save(self, snapshot: Snapshot, before_decay: bool = False) -> None:
        """The newest checkpoint that is `before_decay` is kept, so that the run can be given more epochs."""
        snapshot = Snapshot(snapshot.tensors, snapshot.outline | {"before_decay": before_decay})
        self.wait()
        self._last_saved = time.monotonic()
        self._pending = self._thread.submit(self._write, snapshot)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    @contextmanager
    def open(self) -> Iterator[None]:
        """A write under way is completed even when the run fails."""
        with self._thread:
            yield
            self.wait()

    def _write(self, snapshot: Snapshot) -> None:
        started = time.monotonic()
        step, best_step = (snapshot.outline["progress"][key] for key in ("step", "best_step"))
        outline = json.dumps(snapshot.outline)
        metadata = {"format": FORMAT, "version": str(VERSION), "outline": outline, "run": self._run_id}
        metadata |= self._more_metadata() | {"checksum": str(checksum(snapshot.tensors, outline))}
        save_tensors(self._folder / f"step-{step:08d}.safetensors", snapshot.tensors, metadata, self._folder.parent)
        # Files of later steps are damaged ones that the resume passed over; they count for nothing.
        present = list_checkpoints(self._folder)
        kept = {best_step, *[other for other in present if other <= step][-self._keep :]}
        for other in present.keys() - kept - set(steps_to_extend_from(self._folder, step)):
            Written(self._folder.parent).remove(present[other])
        self._publish()
        self.save_seconds = max(self.save_seconds, time.monotonic() - started)
