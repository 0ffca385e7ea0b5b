"""The real W&B client offline, and the real MLflow on a local store."""

import json
import struct
import sys
import threading
from collections import defaultdict
from types import SimpleNamespace

import pytest

import dualtrain
from dualtrain.reporting import trackers
from dualtrain.reporting.services import Tracked
from dualtrain.training.loop import Loop
from tests.support.results import read_log
from tests.support.tiny import tiny_recipe

BLOCK, FILE_HEADER, CHUNK_HEADER = 32768, 7, 7
WHOLE, LAST = 1, 4


def wandb_records(path):
    """A .wandb file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), FILE_HEADER, b""
    while at < len(data):
        if (room := BLOCK - at % BLOCK) < CHUNK_HEADER:
            at += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + CHUNK_HEADER :][:length], at + CHUNK_HEADER + length
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_runs(folder):
    """By id, over all offline files below a folder."""
    runs = defaultdict(lambda: SimpleNamespace(history=[], summary={}))
    for path in sorted(folder.rglob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        records = list(wandb_records(path))
        header = next(record.run for record in records if record.HasField("run"))
        run = runs[header.run_id]
        run.place, run.config = (header.project, header.run_group, header.display_name), values_of(header.config.update)
        for record in records:
            run.summary |= values_of(record.summary.update)
            if record.HasField("history"):
                run.history.append(values_of(record.history.item) | {"step": record.history.step.num})
    return list(runs.values())


@pytest.fixture(scope="module")
def tracked(tiny_shards, tmp_path_factory):
    """Two folds. The first is stopped between an epoch and its validation, and later crashes past its checkpoint."""
    wandb, mlflow = pytest.importorskip("wandb"), pytest.importorskip("mlflow")
    folder = tmp_path_factory.mktemp("tracked")
    keys = {"run.trackers": ["wandb", "mlflow"], "data.validation": {"folds": 2, "fold": "all"}, "train.epochs": 3}
    recipe = tiny_recipe(tiny_shards, folder / "first/b2", keys | {"hardware.cache_dir": folder / "cache"})
    store, validate = f"sqlite:///{folder}/mlflow.db", Loop.validate

    def stop(loop):
        loop.flags.reason = "signal"
        return False

    def crash_in_the_last_epoch(loop):
        if loop.state.progress.step == 6:
            raise dualtrain.RunError("a crash")
        return validate(loop)

    with pytest.MonkeyPatch.context() as patch:
        variables = {"WANDB_PROJECT": "whales", "MLFLOW_EXPERIMENT_NAME": "whales", "MLFLOW_TRACKING_URI": store}
        for name, value in (variables | {"WANDB_CACHE_DIR": folder, "WANDB_CONFIG_DIR": folder}).items():
            patch.setenv(name, str(value))
        patch.setattr(sys, "argv", ["dualtrain", "data.path=https://localhost/a?sig=hush-hush"])
        patch.setattr(Loop, "validate", stop)
        assert dualtrain.train(recipe).step == 2
        patch.setattr(Loop, "validate", crash_in_the_last_epoch)
        patch.setattr("dualtrain.training.early_stopping.EarlyStopping.rank", lambda *_: False)  # So none is saved.
        with pytest.raises(dualtrain.RunError, match="a crash"):
            dualtrain.train(recipe)
        assert read_log(folder / "first/b2/fold-0")[-1]["step"] == 6
        patch.setattr(Loop, "validate", validate)
        result = dualtrain.train(recipe, {"run.dir": folder / "second/b2", "run.resume_from": recipe.run.dir})
        wandb.teardown()
    return SimpleNamespace(folder=folder, result=result, client=mlflow.MlflowClient(store))


def expected(tracked, fold):
    run, kinds = tracked.result.dir / f"fold-{fold}", ("train", "validation")
    losses = {f"{kind}/loss": [(row["step"], row["loss"]) for row in read_log(run, kind)] for kind in kinds}
    assert [len(each) for each in losses.values()] == [6, 3]
    return losses, tracked.result.summary["folds"][fold]["metrics"]["accuracy"]


@pytest.mark.slow
def test_each_fold_is_one_wandb_run_with_each_step_once(tracked):
    runs = sorted(wandb_runs(tracked.folder), key=lambda run: run.place)
    assert [run.place for run in runs] == [("whales", "b2", "b2/fold-0"), ("whales", "b2", "b2/fold-1")]
    for fold, run in enumerate(runs):
        losses, accuracy = expected(tracked, fold)
        assert [row["step"] for row in run.history] == [1, 2, 3, 4, 5, 6]
        assert {name: [(row["step"], row[name]) for row in run.history if name in row] for name in losses} == losses
        assert (run.config["train.lr"], run.summary["final/accuracy"]) == (0.1, accuracy)
    assert not any(b"hush-hush" in path.read_bytes() for path in tracked.folder.rglob("*.wandb"))


@pytest.mark.slow
def test_each_fold_is_one_mlflow_run_with_each_step_once(tracked):
    client = tracked.client
    runs = client.search_runs([client.get_experiment_by_name("whales").experiment_id], order_by=["run_name"])
    assert [(run.data.tags["group"], run.info.run_name) for run in runs] == [("b2", "b2/fold-0"), ("b2", "b2/fold-1")]
    for fold, run in enumerate(runs):
        losses, accuracy = expected(tracked, fold)
        for name, points in losses.items():
            assert (
                sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, name)) == points
            )
        assert (run.data.params["train.lr"], run.data.metrics["final/accuracy"]) == ("0.1", accuracy)
        assert run.info.status == "FINISHED"


@pytest.mark.parametrize(
    ("address", "names"),
    [
        ("runs/b2", ("b2", None)),
        ("s3://bucket/b2/fold-3/", ("b2/fold-3", "b2")),
        ("runs/rates/lr=0.1/seed-2/fold-0", ("rates/lr=0.1/seed-2/fold-0", "rates")),
    ],
)
def test_a_run_is_named_after_its_folder(address, names):
    assert Tracked(address, None, {}, "").names() == names


def test_a_tracker_that_is_not_installed_is_refused(recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(dualtrain.UserError, match="pip install wandb"):
        dualtrain.train(recipe, {"run.trackers": "wandb"})


@pytest.mark.slow
def test_a_store_that_cannot_be_opened_costs_only_its_rows(recipe, tmp_path, monkeypatch, capsys):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    assert dualtrain.train(recipe, {"run.trackers": "mlflow", "hardware.cache_dir": tmp_path}).status == "finished"
    assert "Going on without mlflow" in capsys.readouterr().err


def test_accelerates_other_trackers_get_the_rows_and_one_that_hangs_holds_up_no_step(recipe, monkeypatch, capsys):
    from accelerate import tracking

    rows, released = [], threading.Event()

    def log(values, step):
        rows.append((step, values["train/loss"]))
        if step == 3:
            released.wait()

    started = SimpleNamespace(log=log, finish=lambda: None)
    service = SimpleNamespace(init=lambda **_: started, config={})
    monkeypatch.setitem(sys.modules, "swanlab", service)
    monkeypatch.setattr(tracking, "get_available_trackers", lambda: ["swanlab"])
    monkeypatch.setattr(trackers, "_PATIENCE_SECONDS", 0.2)
    try:
        run = dualtrain.train(recipe, {"run.trackers": "swanlab"})
        assert run.status == "finished" and "swanlab has not taken all rows" in capsys.readouterr().err
        assert rows == [(row["step"], row["loss"]) for row in read_log(run.dir)[:3]]
    finally:
        released.set()
