"""The run folder: its files, and who may write to it."""

import errno
import fcntl
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from dualtrain.console import warn
from dualtrain.data.dataset import absolute_addresses
from dualtrain.errors import UserError
from dualtrain.migrations import migrate_marks, migrate_run
from dualtrain.recipe.loading import check, dump_recipe, load_recipe
from dualtrain.recipe.schema import Model, Recipe
from dualtrain.redaction import redacted_values
from dualtrain.runs.card import DataCard
from dualtrain.system.addresses import checked
from dualtrain.system.atomic import remove_unfinished, writing
from dualtrain.system.outputs import RECORD, RUN, Written, write_json, write_text

FORMAT, VERSION = "dualtrain-run", 4
FOLDS_FORMAT, FOLDS_VERSION = "dualtrain-folds", 1
_LOCK_SECONDS = 3
_DEFAULTS = Recipe.model_validate({"data": {"path": "none"}, "model": {"name": "none"}}).model_dump(mode="json")


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """A folder's checkpoints by their step, oldest first."""
    found = {path.stem.removeprefix("step-"): path for path in folder.glob("step-*.safetensors")}
    return dict(sorted((int(step), path) for step, path in found.items() if step.isdecimal()))


@dataclass(frozen=True)
class Resolution:
    """How a run's recipe came about."""

    given: list[str]
    """The keys that the user set. A resume takes all others from the run."""
    choices: dict[str, str]
    """The keys that were chosen from the data, each with its reason."""


class RunFolder:
    def __init__(self, path: str | Path, address: str | None = None) -> None:
        """`address` is that of the bucket's folder, if `path` holds a copy of one."""
        self.path = Path(checked(path))
        self.address = address or str(self.path)
        self.publish: Callable[[], None] = _keep_here
        """Called whenever the files are in a state worth keeping."""
        self.card_file = self.path / "run.json"
        self.recipe_file = self.path / "recipe.yaml"
        self.plan_file = self.path / "plan.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.trackers_file = self.path / "trackers.jsonl"
        self.summary_file = self.path / "summary.json"
        self.weights_file = self.path / "model.safetensors"
        self.predictions_file = self.path / "predictions.csv"
        self.image_predictions_file = self.path / "predictions.images.csv"
        self.truth_file = self.path / "truth.parquet"
        self.lineage_file = self.path / "lineage.parquet"
        self.gallery_file = self.path / "gallery.safetensors"
        self.review_file = self.path / "review.json"
        self.report_file = self.path / "report.html"
        self.plugins_file = self.path / "plugins.txt"
        self.folds_file = self.path / "folds.json"
        self.record_file = self.path / RECORD
        self.checkpoints = self.path / "checkpoints"

    @property
    def results(self) -> list[Path]:
        return [
            self.plan_file,
            self.plugins_file,
            self.lineage_file,
            self.metrics_file,
            self.trackers_file,
            self.weights_file,
            self.predictions_file,
            self.image_predictions_file,
            self.truth_file,
            self.gallery_file,
            self.review_file,
            self.report_file,
            self.summary_file,
        ]

    def is_run(self) -> bool:
        return self.card_file.is_file()

    def folds(self) -> list[str]:
        """The folders of its folds, if it is a run of all folds."""
        content = self.read_json(self.folds_file) if self.folds_file.is_file() else {}
        if content.get("version", 0) > FOLDS_VERSION:
            raise UserError(f"{self.address} was written by a newer dualtrain: upgrade to open it.")
        return [Path(str(name)).name for name in content.get("folds", [])]

    def read_json(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"Can't read {path} ({error}). Restore it, or use another run folder.") from None

    def card(self) -> DataCard:
        try:
            return DataCard.from_json(self._record()["data"])
        except (KeyError, TypeError):
            raise UserError(f"{self.card_file} is damaged. Restore it, or use another run folder.") from None

    def recipe(self) -> Recipe:
        """The run's recipe from run.json, because a user may have edited recipe.yaml to train from it."""
        return check(Recipe, self._record().get("recipe", {}), str(self.card_file))

    def resolution(self) -> Resolution:
        record = self._record()
        return Resolution(list(record.get("given", ())), dict(record.get("choices", {})))

    def standalone_recipe(self) -> Recipe:
        """A model from the Hub or from a folder is named by its architecture, so that neither is needed again."""
        origin = self._record().get("origin") or {}
        recipe = self.recipe()
        return recipe.model_copy(
            update={"model": check(Model, recipe.model.model_dump() | origin, str(self.card_file))}
        )

    def run_id(self) -> str | None:
        """What its weights and checkpoints are marked with."""
        return self._record().get("id")

    def read_parquet(self, path: Path, newest_version: int) -> pa.Table:
        """Read one of the run's Parquet files, with its checksums. Raises ValueError if another run wrote it."""
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read()
        metadata = table.schema.metadata or {}
        if int(metadata[b"version"]) > newest_version:
            raise UserError(f"{path} was written by a newer dualtrain: upgrade to open it.")
        if metadata[b"run"].decode() != str(self.run_id()):
            raise ValueError("another run wrote it")
        return table

    def owns(self, metadata: dict[str, str]) -> bool:
        """Whether the weights or the gallery with this metadata are this run's."""
        return migrate_marks(metadata, self._record()).get("run") == str(self.run_id())

    def code(self) -> dict[str, str]:
        """The text of its plugins. Nothing runs it."""
        return dict(self._record().get("plugins", {}))

    def _record(self) -> dict[str, Any]:
        content = self.read_json(self.card_file) if self.is_run() else {}
        if content.get("format") != FORMAT or not isinstance(content.get("version"), int):
            raise UserError(f"{self.address} is not a dualtrain run folder: it has no run.json of dualtrain's.")
        if content["version"] > VERSION:
            raise UserError(f"{self.address} was written by a newer dualtrain: upgrade to open it.")
        try:
            return migrate_run(content, _DEFAULTS)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise UserError(f"{self.card_file} is damaged. Restore it, or use another run folder.") from None

    def finished_summary(self) -> dict[str, Any] | None:
        """The summary of a finished run. None if it has not finished, or the file can't be read."""
        with suppress(UserError):
            summary = self.read_json(self.summary_file) if self.is_run() or self.folds_file.exists() else {}
            return summary if summary.get("status") == "finished" else None
        return None

    def newest_step(self) -> int:
        """-1 without a checkpoint."""
        return max(list_checkpoints(self.checkpoints), default=-1)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """The kernel holds the lock, so it ends with the process, however that ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise UserError(
                f"Can't write to run.dir {self.path}: {error.strerror}. Choose another; to continue a read-only "
                "run, name it in run.resume_from."
            ) from None
        with lock:
            try:
                _lock(lock)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    raise UserError(
                        f"Another run is using {self.address}. Wait for it, or set a new run.dir."
                    ) from None
                warn(f"{self.path} can't be locked ({error.strerror}): see that no other run uses it.")
            for folder in (self.path, self.checkpoints):
                remove_unfinished(folder)
            self.adopt()
            yield

    def adopt(self) -> None:
        """Record the files of a run that has no record of them, as after a copy that left hidden files out.

        Those that people edit are not among them, and so are kept.
        """
        if not self._has_our_mark() or (written := Written(self.path)):
            return
        for_people = self.plugins_file, self.predictions_file, self.report_file
        with writing(self.path):
            for path in (self.card_file, self.folds_file, *self.results, *list_checkpoints(self.checkpoints).values()):
                if path.is_file() and path not in for_people:
                    written.note(path)
            for path in self.path.glob("tensorboard/events.out.tfevents.*"):
                written.note(path, grows=True)

    def _has_our_mark(self) -> bool:
        """A user may have a run.json or a folds.json too."""
        for path, mark in ((self.card_file, FORMAT), (self.folds_file, FOLDS_FORMAT)):
            with suppress(UserError):
                if self.read_json(path).get("format") == mark:
                    return True
        return False

    def begin(
        self,
        recipe: Recipe,
        resolution: Resolution,
        card: DataCard,
        code: dict[str, str],
        run_id: str | None,
        timm: dict[str, Any] | None,
        origin: dict[str, Any],
    ) -> None:
        """`timm` are the arguments with which timm builds the model, and `origin` is for `standalone_recipe`."""
        norm_batch = {} if recipe.stages else {"train.norm_batch": recipe.train.norm_group}
        whole = load_recipe(recipe, absolute_addresses(recipe.data) | norm_batch)
        resolved = load_recipe(redacted_values(whole.model_dump(mode="json")))
        record: dict[str, Any] = {}
        with suppress(UserError):
            record = self._record()  # What a migration has noted stays.
        record |= {"format": FORMAT, "version": VERSION, "id": run_id, "timm": timm, "origin": origin}
        record |= {"plugins": code, **redacted_values(asdict(resolution))}
        record |= {
            "data": card.to_json(),
            "recipe": resolved.model_dump(mode="json"),
        }
        write_json(self.card_file, record)
        written, copies = Written(self.path), "\n".join(f"# ----- {name} -----\n{text}" for name, text in code.items())
        for path, text in ((self.recipe_file, dump_recipe(resolved)), (self.plugins_file, copies)):
            if text and written.is_free(path, RUN):  # These are for people, and one that they have edited stays.
                write_text(path, text)
        with writing(self.checkpoints):
            self.checkpoints.mkdir(exist_ok=True)
        written.remove(self.summary_file)  # It told how the part before this one ended.


def _lock(file: IO[str]) -> None:
    """A run that has just been killed holds its lock until the kernel has freed its memory."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.1)
    return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _keep_here() -> None:
    """A local folder has nowhere to publish to. Unlike a lambda, this can be sent to a replica."""
