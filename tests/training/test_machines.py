import shutil

import pytest

from tests.support import faults
from tests.support.forks import SEARCH_PATH, Fork
from tests.support.layouts import free_port
from tests.support.results import largest_difference, read_log, read_summary, read_weights
from tests.support.tiny import pack_tiny, write_recipe

SETTINGS = {"train.epochs": 2, "train.optimizer": "adamw", "train.norm_batch": 16}


def on_its_disk(stage, rank):
    disk = stage.folder / f"machine-{rank}"
    shutil.copytree(stage.shards, disk / "shards", dirs_exist_ok=True)
    return SETTINGS | {"data.path": disk / "shards", "run.dir": disk / "run"}


def launch_two_machines(stage):
    """Each has its own launcher."""
    port, variables = str(free_port()), {"PYTHONPATH": SEARCH_PATH, "OMP_NUM_THREADS": "1"}
    stage.begin_output()
    for rank in range(2):
        path = write_recipe(stage.folder / f"recipe-{rank}.yaml", stage.recipe(on_its_disk(stage, rank)))
        place = ["--nnodes", "2", "--node-rank", str(rank), "--master-addr", "127.0.0.1", "--master-port", port]
        options = {"cwd": stage.folder, "env": variables, "stdout": stage.log, "stderr": stage.log}
        stage.commands.append(Fork("torch.distributed.run", *place, "-m", faults.__name__, "train", path, **options))
    assert stage.wait_for_end() == [0, 0], stage.output


@pytest.mark.slow
def test_two_launchers_with_separate_disks_train_and_resume_to_the_one_machine_result(stage):
    stage.start_machines(*(on_its_disk(stage, rank) | {"run.stop_at_step": 3} for rank in range(2)))
    assert stage.wait_for_end() == [0, 0], stage.output
    launch_two_machines(stage)
    assert stage.output.count("Resuming after step 3.") == 1
    run, alone = stage.folder / "machine-0" / "run", stage.train_here(SETTINGS).dir
    assert largest_difference(read_weights(run), read_weights(alone)) < 1e-4
    assert [row["loss"] for row in read_log(run)] == pytest.approx([row["loss"] for row in read_log(alone)], abs=1e-4)
    first, second = read_summary(run)["replica_checksums"]
    assert first == second
    assert not (stage.folder / "machine-1" / "run").exists()


@pytest.mark.slow
def test_an_optimizer_that_draws_random_numbers_draws_the_same_on_every_rank(stage):
    for layout in ("single", "ranks"):
        settings = SETTINGS | {"train.optimizer": "kron", "run.dir": stage.folder / layout}
        stage.start(layout, settings)
        assert set(stage.wait_for_end()) == {0}, stage.output
    first, second = read_summary(stage.folder / "ranks")["replica_checksums"]
    assert first == second
    assert largest_difference(read_weights(stage.folder / "ranks"), read_weights(stage.folder / "single")) < 1e-4


def assert_both_refuse(stage, message):
    assert stage.wait_for_end() == [2, 2], stage.output
    assert stage.output.count(message) == 2, stage.output


def test_machines_that_were_given_different_recipes_both_refuse(stage):
    stage.start_machines({}, {"train.lr": 0.5})
    assert_both_refuse(stage, "train.lr is 0.01 on rank 0 and 0.5 on rank 1")
    assert not stage.run.exists()


def test_machines_that_hold_different_data_both_refuse(stage):
    stage.start_machines({}, {"data.path": pack_tiny(stage.folder / "other", training=65)})
    assert_both_refuse(stage, "the data's fingerprint is")


def test_every_machine_hears_why_the_writer_refused_its_folder(stage):
    stage.train_here({"run.stop_at_step": 1, "run.seed": 1})
    stage.start_machines({}, {"run.dir": stage.folder / "elsewhere"})
    assert_both_refuse(stage, "run.seed was 1 and is now 0")


def test_machines_that_swapped_ranks_do_not_train_the_saved_steps_again(stage):
    stage.train_here({"run.stop_at_step": 3})
    stage.start_machines({"run.dir": stage.folder / "elsewhere"}, {})
    assert_both_refuse(stage, "holds this run up to step 3")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ranks", pytest.param("xla", marks=pytest.mark.xla)])
def test_pretrained_weights_are_read_once_reach_all_replicas_and_are_not_read_on_resume(stage, layout):
    settings = {"model.name": "faulty_net.weights", "model.pretrained": True, "train.freeze": ["stem"]}
    stage.start(layout, settings | {"train.epochs": 1, "run.stop_at_step": 1})
    assert set(stage.wait_for_end()) == {0}, stage.output
    assert len(set(read_summary(stage.run)["replica_checksums"])) == 1
    stage.start("single", settings | {"train.epochs": 1})
    assert stage.wait_for_end() == [0], stage.output
    assert (stage.folder / "downloads").read_text() == "once\n"
    assert (read_weights(stage.run)["stem.weight"] == 0.125).all()
