"""Feeding the writer: what an earlier attempt left, then the rest from a pool of threads, in order."""

import time
from collections import defaultdict, deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from dualtrain.images.dropped import Dropped
from dualtrain.images.shapes import UnreadableImage
from dualtrain.packing.destination import shard_bytes
from dualtrain.packing.journal import Journal
from dualtrain.packing.projection import Projection, trial_positions
from dualtrain.packing.regions.cutting import Cutter, PackedSample
from dualtrain.packing.writer import Place, ShardSetWriter

# Enough that one slow image does not idle the other threads, few enough that memory stays flat.
_IMAGES_AHEAD_PER_WORKER = 4
_RETRY_SECONDS = (0.2, 2.0)
_LASTING_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


@dataclass(frozen=True)
class _Outcome:
    stamp: str
    sample: PackedSample | None
    reason: str = ""
    """Why there is no sample."""


class Filling:
    def __init__(self, folder: Path, cutter: Cutter, writer: ShardSetWriter, journal: Journal, workers: int) -> None:
        self._folder, self._cutter, self._writer, self._journal, self._workers = (
            folder,
            cutter,
            writer,
            journal,
            workers,
        )
        self.kept_whole = 0
        self.dropped: dict[Dropped, list[int]] = defaultdict(list)
        self.unreadable: dict[int, str] = {}
        """Reasons by position in the source."""

    def run(self, positions: range) -> None:
        console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False)
        rest = positions[self._resume(positions) :]
        if len(rest) < len(positions):
            console.print(f"Resuming: {len(positions) - len(rest):,} of {len(positions):,} images are done.")
        if not rest:
            return
        trials, projection = self._try_some(rest)
        console.print(projection.announce(self._folder, max(0, shard_bytes(self._folder) - self._writer.size_bytes)))
        progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
        with progress, closing(self._in_order([index for index in rest if index not in trials])) as others:
            task = progress.add_task("Packing", total=len(positions), completed=len(positions) - len(rest))
            for index in rest:
                outcome = trials.pop(index, None) or next(others)
                self._journal.record(outcome.stamp, outcome.sample, self._add(index, outcome.sample, outcome.reason))
                left_out = f" ({len(self.unreadable):,} unreadable)" if self.unreadable else ""
                progress.update(task, advance=1, description=f"Packing{left_out}")

    def _resume(self, positions: range) -> int:
        """Take over the samples that are done, and count them."""
        done = 0
        for index, sample in self._journal.replay(positions):
            # A file that was unreadable gets another try: its drive may be back.
            outcome = _Outcome("", sample) if sample else self._make(index)
            if outcome.sample is not sample:
                break
            self._add(index, sample, outcome.reason)
            done += 1
        self._journal.drop_rest()
        return done

    def _try_some(self, positions: range) -> tuple[dict[int, _Outcome], Projection]:
        few = {"least": 1} if self._cutter.packing.makes_bags else {}  # They wait, whole, until their turn.
        chosen, start = trial_positions(positions, self._workers, **few), time.perf_counter()
        trials = dict(zip(chosen, self._in_order(chosen), strict=True))
        sizes = [self._writer.bytes_for(i, each.sample.images) if each.sample else 0 for i, each in trials.items()]
        return trials, Projection.from_trials(sizes, time.perf_counter() - start, len(positions))

    def _add(self, index: int, sample: PackedSample | None, reason: str) -> list[Place]:
        if sample is None:
            self.unreadable[index] = reason
            return []
        self.kept_whole += sample.whole
        for kind in sample.dropped:
            self.dropped[kind].append(index)
        return self._writer.add(index, sample.images, sample.provenance, sample.original_size)

    def _make(self, index: int) -> _Outcome:
        # Stamped before the read, so that a file that changes meanwhile is packed again on a resume.
        stamp = self._journal.stamp(index)
        try:
            return _Outcome(stamp, self._cut_patiently(index))
        except (UnreadableImage, OSError) as error:
            return _Outcome(stamp, None, getattr(error, "strerror", None) or str(error))

    def _cut_patiently(self, index: int) -> PackedSample:
        for pause in _RETRY_SECONDS:
            try:
                return self._cutter(index)
            except _LASTING_ERRORS:
                raise
            except OSError:
                time.sleep(pause)
        return self._cutter(index)

    def _in_order(self, positions: Sequence[int]) -> Generator[_Outcome, None, None]:
        # Threads, since the codecs and the resize release the GIL, and processes would need a guarded script.
        pool = ThreadPoolExecutor(self._workers)
        pending: deque[Future[_Outcome]] = deque()
        try:
            for index in positions:
                pending.append(pool.submit(self._make, index))
                if len(pending) > _IMAGES_AHEAD_PER_WORKER * self._workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
