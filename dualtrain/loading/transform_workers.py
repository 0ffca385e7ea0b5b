"""`augment.transforms`, each decoding thread's in a process of its own.

In threads, a user's Python would hold up the training loop, and libraries that draw from one generator for the
process would give another result each time. The processes are forked, as a DataLoader's are, and so know every plugin.
"""

import gc
import mmap
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from weakref import WeakSet

import numpy as np
import torch
from PIL import Image

from dualtrain.console import warn
from dualtrain.errors import RunError, UserError, one_line
from dualtrain.loading.decoding import Canvas
from dualtrain.plugin_guard import naming_plugin_lines
from dualtrain.plugins import bound

Key = tuple[int, int, int]
"""The seed, the step, and the image's position in the whole batch."""
_REPEATED_IMAGES = 4
_ORPHAN_SECONDS = 0.5
_FORKING = threading.Lock()
_PARENTS_ENDS: WeakSet[Connection] = WeakSet()
"""Of all workers' pipes. A fork inherits them, and a pipe ends only once every copy is closed."""


class TransformWorker:
    """One process. It changes the image in the top left of `pixels`, which both sides see."""

    def __init__(self, names: Sequence[str], canvas: Canvas) -> None:
        shape, dtype = (canvas.height, canvas.width, canvas.channels), np.dtype(f"u{canvas.bits // 8}")
        self.pixels: np.ndarray = np.ndarray(shape, dtype, mmap.mmap(-1, canvas.image_bytes // canvas.views))
        self._names, self._calls, parent = names, 0, os.getpid()
        with _FORKING, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside threads.
            self._pipe, other = Pipe()
            _PARENTS_ENDS.add(self._pipe)
            if not (pid := os.fork()):
                try:
                    self._serve(other, parent)
                finally:
                    os._exit(0)
            other.close()
        self._pid = pid

    def __call__(self, size: tuple[int, int], key: Key) -> tuple[tuple[int, int], str | None]:
        """The new size, and the name of a transform that has just been found to differ from call to call."""
        self._calls += 1
        try:
            self._pipe.send((size, key, self._calls <= _REPEATED_IMAGES))
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise RunError(
                f"The process that runs {', '.join(self._names)} of augment.transforms has died. It may have crashed, "
                "or run out of RAM."
            ) from None
        if isinstance(answer, str):
            raise UserError(answer)
        return answer

    def close(self) -> None:
        with suppress(OSError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self._pipe.close()

    def _serve(self, pipe: Connection, parent: int) -> None:
        """Until its pipe ends. A parent that starts again in place keeps its id, and needs the lock that this holds."""
        for end in _PARENTS_ENDS:
            end.close()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)  # A run that is asked to stop still finishes its step.
        gc.freeze()  # A collection would copy the parent's pages.
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        torch.set_num_threads(1)
        if cv2 := sys.modules.get("cv2"):
            cv2.setNumThreads(0)
        while os.getppid() == parent:
            if pipe.poll(_ORPHAN_SECONDS):
                request = pipe.recv()  # Its EOFError ends this process.
                try:
                    with naming_plugin_lines():
                        pipe.send(self._transform(*request))
                except Exception as error:
                    pipe.send(str(error) if isinstance(error, UserError) else f"augment.transforms: {one_line(error)}.")

    def _transform(self, size: tuple[int, int], key: Key, repeats: bool) -> tuple[tuple[int, int], str | None]:
        image, unsteady = np.ascontiguousarray(self.pixels[: size[0], : size[1]]), None
        for place, name in enumerate(self._names):
            first = _applied(name, image.copy(), (*key, place)).copy() if repeats else None
            image = _applied(name, image, (*key, place))
            if first is not None and not np.array_equal(first, image):
                unsteady = unsteady or str(name)
        image = _within(image, self.pixels.shape[:2])
        self.pixels[: image.shape[0], : image.shape[1]] = image
        return (image.shape[0], image.shape[1]), unsteady


class TransformWorkers:
    def __init__(self, names: Sequence[str], canvas: Canvas, count: int) -> None:
        self._all = [TransformWorker(names, canvas) for _ in range(count)]
        self._idle: SimpleQueue[TransformWorker] = SimpleQueue()
        self._unrepeatable: set[str] = set()
        for each in self._all:
            self._idle.put(each)

    @contextmanager
    def one(self) -> Iterator[TransformWorker]:
        transform_worker = self._idle.get()
        try:
            yield transform_worker
        finally:
            self._idle.put(transform_worker)

    def warn_unrepeatable(self, name: str) -> None:
        if name not in self._unrepeatable:
            self._unrepeatable.add(name)
            warn(
                f"augment.transforms: {name} gave two results for one image and one generator, so this run can't be "
                "repeated. Seed it from the generator, as in pipeline.set_random_seed(int(rng.integers(2**32)))."
            )

    def close(self) -> None:
        for each in self._all:
            each.close()


def _applied(name: str, image: np.ndarray, key: tuple[int, ...]) -> np.ndarray:
    own, others = np.random.SeedSequence(key).spawn(2)
    seed = int(others.generate_state(1)[0])
    for seeded in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seeded(seed)
    given = bound("transform", name)(image, np.random.default_rng(own))
    result = np.atleast_3d(np.asarray(given)) if isinstance(given, np.ndarray | Image.Image | torch.Tensor) else None
    if (
        result is None
        or result.dtype != image.dtype
        or result.shape[2:] not in (image.shape[2:], (1,))
        or not result.size
    ):
        found = f"a {type(given).__name__}" if result is None else f"{result.dtype} {list(result.shape)}"
        raise UserError(
            f"augment.transforms: {name} must return {image.dtype} [height, width, {image.shape[2]}], and returns "
            f"{found}. Leave normalising and ToTensor to dualtrain."
        )
    result = result if result.shape[2] == image.shape[2] else result.repeat(image.shape[2], 2)
    return np.require(result, requirements=["C", "W"])


def _within(image: np.ndarray, room: tuple[int, ...]) -> np.ndarray:
    """A transform may enlarge an image, and a batch's shape is fixed."""
    if (share := min(np.divide(room, image.shape[:2]))) >= 1:
        return image
    size = max(1, round(image.shape[1] * share)), max(1, round(image.shape[0] * share))
    planes = [Image.fromarray(each.astype(np.float32)) for each in np.moveaxis(image, 2, 0)]
    return (
        np.stack([np.asarray(each.resize(size, Image.Resampling.BILINEAR)) for each in planes], 2)
        .round()
        .astype(image.dtype)
    )
