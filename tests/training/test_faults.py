import os
import re
import resource
import signal
from contextlib import suppress
from itertools import pairwise

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

import dualtrain
from dualtrain.loading.sampler import SampleOrder
from tests.support.forks import REPLICA_MARK
from tests.support.reference import train_plainly
from tests.support.results import largest_difference, read_log, read_summary, read_table, read_weights
from tests.support.resumption import assert_identical, assert_resumable, read_checkpoint
from tests.support.stage import checkpoint_steps
from tests.support.tiny import pack_tiny, tiny_pixels, tiny_recipe

XLA = pytest.mark.xla
MINUTE = 60
ORDER = SampleOrder(np.arange(64), 16, seed=0)
POISONED = int(ORDER.batch(2)[-1])  # On the last replica, and late enough for XLA's mask to be in use.


def pack_poisoned(folder):
    return pack_tiny(folder, pixels=lambda index: tiny_pixels(index) | np.uint8(255 * (index == POISONED)))


def spoil(shards, samples):
    """Flip a byte of each sample. Returns a function that restores them."""
    index, path = pq.read_table(shards / "index.parquet"), shards / "shard-000000.tar"
    original = path.read_bytes()
    data = bytearray(original)
    for sample in samples:
        data[index["offset"][sample].as_py() + 60] ^= 0xFF
    path.write_bytes(data)
    return lambda: path.write_bytes(original)


def train_on(stage, layout, settings):
    stage.start(layout, settings)
    assert set(stage.wait_for_end()) == {0}, stage.output
    summary = read_summary(stage.run)
    assert len(set(summary["replica_checksums"])) == 1
    return summary


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["single", "ranks", pytest.param("xla", marks=XLA)])
def test_a_non_finite_step_is_dropped_whole_and_an_unreadable_sample_is_masked(stage, layout):
    shards, unreadable = pack_poisoned(stage.folder / "data"), int(ORDER.batch(0)[-1])
    spoil(shards, [unreadable])
    settings = {"data.path": shards, "train.optimizer": "adamw", "train.epochs": 3, "run.log_every": 4}
    summary = train_on(stage, layout, settings)
    plain = train_plainly(stage.recipe(settings), unreadable=[unreadable])
    assert np.isnan(plain.losses).sum() == summary["dropped_steps"] == 3
    assert largest_difference(read_weights(stage.run), plain.weights) < 1e-4
    counters = [count for name, count in read_checkpoint(stage.run, 12).items() if re.search("step$|tracked$", name)]
    assert len(counters) == 10 + 3 and set(map(int, counters)) == {9}
    means = [np.nanmean(plain.losses[first:last]) for first, last in pairwise([0, 1, 4, 8, 12])]
    assert [row["loss"] for row in read_log(stage.run)] == pytest.approx(means, abs=1e-4)
    assert "Step 3 was not finite" in stage.output
    assert f"{unreadable:04d}.png is unreadable" in stage.output and summary["unreadable_reads"] == 3


@XLA
def test_on_xla_a_dropped_step_does_not_count_in_an_optimizer_that_counts_on_the_host(stage):
    settings = {"data.path": pack_poisoned(stage.folder / "data"), "train.optimizer": "lamb", "train.epochs": 1}
    assert train_on(stage, "xla", settings)["dropped_steps"] == 1
    eager = stage.train_here(settings | {"run.dir": stage.folder / "eager"}).dir
    assert largest_difference(read_weights(stage.run), read_weights(eager)) < 1e-4
    assert {int(count) for name, count in read_checkpoint(stage.run, 4).items() if name.endswith("/step")} == {3}


@pytest.mark.slow
def test_a_streak_of_non_finite_steps_ends_the_run_and_keeps_the_checkpoints_before_it(recipe, monkeypatch, tmp_path):
    settings = {"model.name": "faulty_net", "train.epochs": 6, "run.checkpoint_every": "0s"}
    recipe = dualtrain.load_recipe(recipe, settings | {"data.validation": None})
    for step in (2, 3):
        run = dualtrain.train(recipe, {"run.stop_at_step": step}).dir
    good = {path: path.read_bytes() for path in run.glob("checkpoints/*")}
    with monkeypatch.context() as patched:
        patched.setattr("tests.support.faults.WHITE", -np.inf)  # As when a precision is too narrow.
        for _ in range(2):
            with pytest.raises(
                dualtrain.RunError, match=r"10 steps in a row, up to step 13,.*repeat this: start a new"
            ):
                dualtrain.train(recipe)
            assert {path: path.read_bytes() for path in run.glob("checkpoints/*")} == good
    assert [row["loss"] for row in read_log(run)][3:] == [None] * 9
    assert dualtrain.train(recipe).summary["dropped_steps"] == 0
    unbroken = dualtrain.train(recipe, {"run.dir": tmp_path / "unbroken"}).dir
    assert largest_difference(read_weights(run), read_weights(unbroken)) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("samples", "count"), [([3, 9], "2 of 64"), ([70, 71], "2 of 16")])
def test_too_many_unreadable_samples_end_the_run_until_the_shards_are_restored(tmp_path, samples, count):
    recipe = tiny_recipe(pack_tiny(tmp_path), tmp_path / "run")
    restore = spoil(tmp_path / "shards", samples)
    with pytest.raises(dualtrain.RunError, match=f"{count} samples are unreadable.*data.max_unreadable"):
        dualtrain.train(recipe)
    allowed = dualtrain.train(recipe, {"data.max_unreadable": 0.125, "run.dir": tmp_path / "allowed"})
    assert allowed.status == "finished" and len(read_table(allowed.dir / "predictions.csv")) == 16
    restore()
    assert_identical(dualtrain.train(recipe).dir, dualtrain.train(recipe, {"run.dir": tmp_path / "unbroken"}).dir)


def test_a_read_that_fails_twice_is_tried_again_and_changes_nothing(recipe, tmp_path, monkeypatch):
    unbroken = dualtrain.train(recipe, {"run.dir": tmp_path / "unbroken"}).dir
    failures = [OSError(5, "Input/output error")] * 2

    def flaky(path, mode):
        with suppress(IndexError):
            raise failures.pop()
        return open(path, mode)

    monkeypatch.setattr("dualtrain.system.transfer.open", flaky, raising=False)
    assert_identical(dualtrain.train(recipe).dir, unbroken)
    assert not failures


def replica_processes(stage):
    """By rank. XLA's replicas on a CPU are threads of one process."""
    commands = [psutil.Process(command.pid) for command in stage.commands]
    found = [
        p for p in stage.processes() if p not in commands and ("RANK" in p.environ() or REPLICA_MARK in p.cmdline())
    ]
    return sorted(found, key=lambda process: process.environ().get("RANK")) or commands


def lose_the_shard(stage):
    path = stage.shards / "shard-000000.tar"
    path.rename(stage.folder / "away")
    return lambda: (stage.folder / "away").rename(path)


def break_a_worker(stage):
    (stage.folder / "break-worker").touch()


def kill_the_last_replica(stage):
    replica_processes(stage)[-1].kill()


def kill_the_first_replica(stage):
    replica_processes(stage)[0].kill()


def kill_the_launcher(stage):
    os.kill(stage.commands[0].pid, signal.SIGKILL)


def fill_the_disk_for_the_log(stage):
    log, kept, link = stage.run / "metrics.jsonl", stage.folder / "kept", stage.folder / "link"
    os.link(log, kept)
    link.symlink_to("/dev/full")
    link.replace(log)
    return lambda: kept.replace(log)


def leave_no_room_for_a_checkpoint(stage):
    size = max(stage.run.glob("checkpoints/step-*")).stat().st_size
    replica_processes(stage)[0].rlimit(resource.RLIMIT_FSIZE, (size // 2, size // 2))


WORKER = r"A loader worker failed on \d+\.png: MemoryError: no room for the pixels"
LOG = r"Could not write \S+metrics.jsonl: No space left on device"
CHECKPOINT = r"Could not write \S+safetensors: .*File too large"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "fault", "cause"),
    [
        ("single", lose_the_shard, r"No such file or directory.*shard-000000.tar"),
        ("single", break_a_worker, WORKER),
        ("single", fill_the_disk_for_the_log, LOG),
        ("ranks", break_a_worker, WORKER),
        ("ranks", fill_the_disk_for_the_log, LOG),
        ("ranks", kill_the_first_replica, "Rank 1 lost contact"),
        ("accelerate", kill_the_last_replica, "SIGKILL"),
        ("torchrun", kill_the_launcher, "the launcher was killed"),
        pytest.param("xla", break_a_worker, WORKER, marks=XLA),
        pytest.param("xla", fill_the_disk_for_the_log, LOG, marks=XLA),
        pytest.param("xla", kill_the_last_replica, "XLA replica .* was killed", marks=XLA),
        pytest.param("xla", kill_the_launcher, "the launcher was killed", marks=XLA),
    ],
    ids=lambda value: None if callable(value) or value.isalpha() else "",
)
def test_a_fault_ends_every_process_within_a_minute_with_the_cause(stage, capsys, layout, fault, cause):
    stage.start(layout, pause=0.01, ranks=[1] if layout == "ranks" else [0])
    stage.wait_for_training()
    mend = fault(stage) or (lambda: None)
    assert 0 not in stage.wait_for_end(MINUTE)
    assert re.search(cause, stage.output), stage.output
    assert layout == "accelerate" or "Traceback" not in stage.output, stage.output
    mend()
    assert_resumable(stage, capsys)


@pytest.mark.slow
def test_a_checkpoint_that_finds_no_room_ends_all_ranks_and_leaves_the_ones_before(stage):
    settings = {"model.name": "test_resnet"}  # Its checkpoints dwarf the logs, which the limit binds too.
    stage.start("ranks", settings)
    stage.wait_for_training()
    leave_no_room_for_a_checkpoint(stage)
    assert stage.wait_for_end(MINUTE) == [1, 1]
    assert re.search(CHECKPOINT, stage.output), stage.output
    assert not any(stage.run.glob("checkpoints/.*"))
    newest = checkpoint_steps(stage.run)[-1]
    assert stage.train_here(settings | {"run.stop_at_step": newest + 1}).step == newest + 1


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["torchrun", pytest.param("tpu.sh", marks=XLA)])
def test_a_launcher_that_is_killed_while_its_replicas_start_leaves_none_waiting(stage, layout):
    stage.start(layout)
    stage.wait_for(lambda: any("torch" in m.path for p in children(stage) for m in p.memory_maps()))
    kill_the_launcher(stage)
    stage.wait_for_end()  # They hear of it once they have imported torch, however long that takes here.
    assert re.search("launcher.* (has ended|was killed)", stage.output), stage.output


def children(stage):
    """Until it starts its own program, a child is a copy of the launcher, and is left out."""
    launcher = psutil.Process(stage.commands[0].pid)
    return [child for child in replica_processes(stage) if child.cmdline() != launcher.cmdline()]
