"""The run folder: its files, who may write to it, and whether a recipe may continue it."""

import errno
import fcntl
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import IO, Any

from dualtrain.console import warn
from dualtrain.data.dataset import absolute_addresses
from dualtrain.data.labels import Encoding
from dualtrain.data.targets import LabelSpace
from dualtrain.errors import UserError
from dualtrain.recipe.comparison import differences, learning_settings
from dualtrain.recipe.loading import check, dump_recipe, load_recipe
from dualtrain.recipe.schema import Recipe
from dualtrain.runs.checkpoints import list_checkpoints
from dualtrain.storage.addresses import checked
from dualtrain.storage.atomic import write_json, write_text, writing

FORMAT, VERSION = "dualtrain-run", 1
FOLDS_FORMAT, FOLDS_VERSION = "dualtrain-folds", 1
_LOCK_SECONDS = 3


@dataclass(frozen=True)
class DataCard:
    """What a run learned of its data: enough to recognise it on resume, and to predict without it."""

    encoding: Encoding
    views: int
    packing: dict[str, Any]
    samples: int
    fingerprint: str
    split_fingerprint: str

    @property
    def classes(self) -> list[str]:
        return self.encoding.main.names

    @classmethod
    def from_json(cls, content: dict[str, Any], recipe: Recipe) -> "DataCard":
        fields = {name: content[name] for name in ("packing", "samples", "fingerprint", "split_fingerprint")}
        if "encoding" in content:
            return cls(Encoding.from_json(content["encoding"]), content["views"], **fields)
        # Some folders of version 1 list only the classes of a multi-class task.
        counts, patches = content["class_counts"], (content["packing"].get("roi") or {}).get("patches") or 1
        target = LabelSpace("multiclass", content["classes"], True, counts, sum(counts))
        return cls(Encoding([target]), patches * (recipe.data.views.count if recipe.data.views else 1), **fields)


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
        self.summary_file = self.path / "summary.json"
        self.weights_file = self.path / "model.safetensors"
        self.predictions_file = self.path / "predictions.csv"
        self.gallery_file = self.path / "gallery.safetensors"
        self.review_file = self.path / "review.json"
        self.report_file = self.path / "report.html"
        self.folds_file = self.path / "folds.json"
        self.checkpoints = self.path / "checkpoints"

    @property
    def results(self) -> list[Path]:
        return [
            self.plan_file,
            self.metrics_file,
            self.weights_file,
            self.predictions_file,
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
            return DataCard.from_json(self._record()["data"], self.recipe())
        except (KeyError, TypeError):
            raise UserError(f"{self.card_file} is damaged. Restore it, or use another run folder.") from None

    def recipe(self) -> Recipe:
        """From run.json, because a user may have edited recipe.yaml to train from it."""
        return check(Recipe, self._record().get("recipe", {}), str(self.card_file))

    def _record(self) -> dict[str, Any]:
        content = self.read_json(self.card_file) if self.is_run() else {}
        if content.get("format") != FORMAT or not isinstance(content.get("version"), int):
            raise UserError(f"{self.address} is not a dualtrain run folder: it has no run.json of dualtrain's.")
        if content["version"] > VERSION:
            raise UserError(f"{self.address} was written by a newer dualtrain: upgrade to open it.")
        return content

    def finished_summary(self) -> dict[str, Any] | None:
        """None also if the weights are gone, and a checkpoint can bring them back."""
        summary = self.read_json(self.summary_file) if self.is_run() and self.summary_file.exists() else {}
        restorable = not self.weights_file.exists() and self.newest_step() >= 0
        return summary if summary.get("status") == "finished" and not restorable else None

    def newest_step(self) -> int:
        """-1 without a checkpoint."""
        return max(list_checkpoints(self.checkpoints), default=-1)

    def check_continues(self, recipe: Recipe, card: DataCard) -> None:
        """Refuse a folder that holds anything but an earlier part of this same run."""
        if self.folds():
            raise UserError(f"{self.address} holds a run of all folds. Set data.validation.fold=all, or a new run.dir.")
        if not self.is_run():
            for path in (self.recipe_file, self.checkpoints, *self.results):
                if path.exists():
                    raise UserError(
                        f"{self.address}/{path.name} exists, and dualtrain did not write it. Set a new run.dir."
                    )
            return
        saved = self.card()
        changes = list(differences(learning_settings(self.recipe()), learning_settings(recipe)))
        if saved.fingerprint != card.fingerprint:
            changes.append(f"data.path holds other images or labels ({saved.samples} samples then, {card.samples} now)")
        elif not changes and saved.split_fingerprint != card.split_fingerprint:
            changes.append("this version of scikit-learn draws other folds")
        if changes:
            raise UserError(f"{self.address} holds another run: {'; '.join(changes)}. Undo that, or set a new run.dir.")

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
            # Writes that a kill cut short: ours, and the temporary files of safetensors.
            for folder, pattern in product((self.path, self.checkpoints), (".*.partial", ".tmp??????")):
                for leftover in filter(Path.is_file, folder.glob(pattern)):
                    leftover.unlink()
            yield

    def begin(self, recipe: Recipe, card: DataCard) -> None:
        norm_batch = {} if recipe.stages else {"train.norm_batch": recipe.train.norm_group}
        resolved = load_recipe(recipe, absolute_addresses(recipe.data) | norm_batch)
        record = {"data": asdict(card), "recipe": resolved.model_dump(mode="json")}
        write_json(self.card_file, {"format": FORMAT, "version": VERSION, **record})
        write_text(self.recipe_file, dump_recipe(resolved))
        with writing(self.checkpoints):
            self.checkpoints.mkdir(exist_ok=True)
            self.summary_file.unlink(missing_ok=True)  # It told how the part before this one ended.
        self.publish()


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
