"""The tracking services: Weights & Biases, MLflow, and the others that accelerate knows.

Each takes a run's scalars step by step. W&B and MLflow keep one run of theirs for each of ours, over all resumes.
"""

import json
import os
import re
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from dualtrain.backends.trackers import start_tracker
from dualtrain.redaction import redacted
from dualtrain.system.addresses import base_name
from dualtrain.system.atomic import exclusively
from dualtrain.system.cache import cache_folder
from dualtrain.system.outputs import Written

VERSION = 1
"""Of the lines of trackers.jsonl."""
_PROJECT = "dualtrain"
_MEMBER = re.compile(r"(.+?)((?:/[^/]+/seed-\d+)?(?:/fold-\d+)?)")


@dataclass(frozen=True)
class Tracked:
    """A run, as the services see it."""

    address: str
    record: Path
    """trackers.jsonl in the run's folder."""
    settings: dict[str, Any]
    cache_dir: str

    def names(self, own: str | None = None) -> tuple[str, str | None]:
        """Its name and its group's. runs/b2/fold-0 is `b2/fold-0` in `b2`, unless `own` takes the place of `b2`."""
        address = self.address if "://" in self.address else os.path.abspath(self.address)
        match = _MEMBER.fullmatch(redacted(address).rstrip("/"))
        assert match is not None
        whole = own or base_name(match[1])
        return whole + match[2], whole if match[2] else None

    def recall(self, service: str) -> tuple[str | None, int]:
        """The id and the step that were last noted for a service."""
        noted = None, 0
        for line in self.record.read_bytes().splitlines() if self.record.exists() else ():
            with suppress(ValueError, KeyError, TypeError):  # A kill may tear a line.
                if (entry := json.loads(line))["tracker"] == service and entry["version"] == VERSION:
                    noted = entry["id"], entry["step"]
        return noted

    def note(self, service: str, run_id: str, step: int) -> None:
        with self.record.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"version": VERSION, "tracker": service, "id": run_id, "step": step}) + "\n")

    def begin_record(self) -> None:
        Written(self.record.parent).note(self.record, grows=True)


class Service(Protocol):
    last_step: int
    """What it had of this run when it was opened. 0 if nothing."""

    def log(self, step: int, scalars: dict[str, float]) -> None: ...

    def finish(self, status: str, scores: dict[str, float]) -> None:
        """`status` is finished, stopped or failed. Only a finished run has `scores`."""
        ...


class Wandb:
    def __init__(self, run: Tracked) -> None:
        import wandb

        given, self._tracked = wandb.setup().settings, run
        name, group = run.names(given.run_name)
        run_id, noted_step = run.recall("wandb")
        own_id = None if group else given.run_id  # One id would merge all folds.
        self._run = wandb.init(
            project=given.project or _PROJECT,
            name=name,
            group=given.run_group or group,
            id=run_id or own_id or secrets.token_hex(8),
            resume="allow",
            reinit="create_new",
            config=run.settings,
            dir=os.environ.get("WANDB_DIR", run.record.parent),
            # Capturing the console would fight the progress bar, and the command line may hold a signed address.
            settings=wandb.Settings(console="off", x_disable_meta=True),
        )
        run.note("wandb", self._run.id, noted_step)
        self.last_step = max(noted_step, self._run.step - 1)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log(scalars, step=step, commit=True)
        if self._run.offline:  # No server can say how far it has got.
            self._tracked.note("wandb", self._run.id, step)

    def finish(self, status: str, scores: dict[str, float]) -> None:
        self._run.summary.update(scores)
        self._run.finish(exit_code=int(status == "failed"))


class Mlflow:
    def __init__(self, run: Tracked) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        # Folds that start together would each create the store's tables, and the experiment.
        with exclusively(cache_folder(run.cache_dir, "mlflow")):
            self._client = MlflowClient()
            found = self._earlier(run) or self._create(run)
        self._id, self._has = found.info.run_id, set(found.data.metrics)
        run.note("mlflow", self._id, 0)
        self._client.update_run(self._id, status="RUNNING")
        new = [Param(key, str(value)) for key, value in run.settings.items() if key not in found.data.params]
        self._client.log_batch(self._id, params=new)
        self.last_step = max(
            (metric.step for metric in self._client.get_metric_history(self._id, "train/epoch")), default=0
        )
        self._step = self.last_step

    def _earlier(self, run: Tracked) -> Any:
        from mlflow.exceptions import MlflowException

        own_id = None if run.names()[1] else os.environ.get("MLFLOW_RUN_ID")
        if not (run_id := run.recall("mlflow")[0] or own_id):
            return None
        try:
            found = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None  # It began in another store.
        return found if found.info.lifecycle_stage == "active" else None

    def _create(self, run: Tracked) -> Any:
        client, title = self._client, os.environ.get("MLFLOW_EXPERIMENT_NAME")
        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")  # `mlflow.set_experiment` sets it too.
        if not experiment_id:
            experiment = client.get_experiment_by_name(title or _PROJECT)
            experiment_id = experiment.experiment_id if experiment else client.create_experiment(title or _PROJECT)
        name, group = run.names()
        tags = json.loads(os.environ.get("MLFLOW_TAGS", "{}")) | ({"group": group} if group else {})
        return client.create_run(experiment_id, tags=tags, run_name=name)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now, self._step = int(time.time() * 1000), step
        # MLflow refuses names such as recall@5.
        metrics = [Metric(re.sub(r"[^\w/. -]", "_", name), value, now, step) for name, value in scalars.items()]
        self._client.log_batch(self._id, metrics=[metric for metric in metrics if not self._is_repeated(metric.key)])

    def _is_repeated(self, name: str) -> bool:
        """A run whose results are written again finishes twice."""
        return name.startswith("final/") and name in self._has

    def finish(self, status: str, scores: dict[str, float]) -> None:
        self.log(self._step, scores)
        self._client.set_terminated(self._id, {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[status])


class FromAccelerate:
    """These can't go on with a run, so each resume starts a new one that gets all steps."""

    last_step = 0

    def __init__(self, name: str, run: Tracked) -> None:
        self._tracker = start_tracker(name, run.record.parent, {key: str(value) for key, value in run.settings.items()})

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._tracker.log(scalars, step=step)

    def finish(self, status: str, scores: dict[str, float]) -> None:
        self._tracker.finish()


def open_service(name: str, run: Tracked) -> Service:
    if name == "wandb":
        return Wandb(run)
    return Mlflow(run) if name == "mlflow" else FromAccelerate(name, run)
