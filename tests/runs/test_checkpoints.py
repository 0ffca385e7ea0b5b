import shutil

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import dualtrain
from dualtrain.runs import checkpoints
from tests.support.results import largest_difference, read_log
from tests.support.resumption import assert_identical
from tests.support.stage import checkpoint_steps, wait_until

DAMAGES = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "a bit of a tensor": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "a digit of the progress": lambda data: data.replace(b'\\"step\\": 3', b'\\"step\\": 2', 1),
    "a tensor's type": lambda data: data.replace(b'"F32"', b'"I32"', 1),
}


def path_of(run, step):
    return run / "checkpoints" / f"step-{step:08d}.safetensors"


@pytest.fixture
def stopped(recipe):
    """A run with checkpoints of steps 2 and 3."""
    dualtrain.train(recipe, ["run.stop_at_step=2"])
    return dualtrain.train(recipe, ["run.stop_at_step=3"]).dir


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(recipe, stopped, tmp_path, capsys, damage):
    path_of(stopped, 3).write_bytes(DAMAGES[damage](path_of(stopped, 3).read_bytes()))
    capsys.readouterr()
    dualtrain.train(recipe)
    said = capsys.readouterr().err
    assert f"Warning: {path_of(stopped, 3)} is damaged" in said and "Resuming after step 2." in said
    assert_identical(stopped, dualtrain.train(recipe, {"run.dir": tmp_path / "unbroken"}).dir)


def test_a_run_whose_checkpoints_are_all_damaged_does_not_silently_start_again(recipe, stopped):
    for step in (2, 3):
        path_of(stopped, step).write_bytes(b"")
    with pytest.raises(dualtrain.UserError, match=r"Every checkpoint .* is damaged"):
        dualtrain.train(recipe)
    assert len(read_log(stopped)) == 3


def test_a_checkpoint_that_cannot_be_opened_is_not_taken_for_damaged(recipe, stopped):
    path_of(stopped, 3).unlink()
    path_of(stopped, 3).symlink_to(stopped / "unmounted")
    with pytest.raises(dualtrain.UserError, match=r"Can't read .*step-00000003"):
        dualtrain.train(recipe)


def test_a_checkpoint_of_a_later_version_is_refused(recipe, stopped):
    with safe_open(path_of(stopped, 3), "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path_of(stopped, 3)).items()}
    save_file(tensors, path_of(stopped, 3), metadata | {"version": str(int(metadata["version"]) + 1)})
    with pytest.raises(dualtrain.UserError, match="newer dualtrain"):
        dualtrain.train(recipe)


@pytest.mark.slow
@pytest.mark.parametrize("keep", [1, 3])
def test_the_last_few_checkpoints_and_the_best_are_kept(recipe, keep):
    settings = {"train.epochs": 12, "train.lr": 0.3, "run.keep_checkpoints": keep}
    for step in (45, 46, 47, 48):
        result = dualtrain.train(recipe, settings | {"run.stop_at_step": step})
    best = max(read_log(result.dir, "validation"), key=lambda row: row["accuracy"])["step"]
    assert best < 45 and result.summary["best_step"] == best
    assert checkpoint_steps(result.dir) == [best, *range(49 - keep, 49)]


def test_checkpoints_follow_the_time_interval(recipe, tmp_path):
    settings = {"data.validation": None, "run.keep_checkpoints": 100}
    assert checkpoint_steps(dualtrain.train(recipe, settings | {"run.checkpoint_every": "1h"}).dir) == [10]
    often = dualtrain.train(recipe, settings | {"run.checkpoint_every": "0s", "run.dir": tmp_path / "often"})
    assert checkpoint_steps(often.dir)[0] == 1


def test_steps_go_on_while_a_checkpoint_is_written_and_do_not_change_it(recipe, tmp_path, monkeypatch):
    settings = {"data.validation": None, "run.checkpoint_every": "0s", "run.keep_checkpoints": 100}
    expected = dualtrain.train(recipe, settings | {"run.stop_at_step": 1, "run.dir": tmp_path / "one"}).dir

    def slow_disk(*arguments):
        wait_until(lambda: (tmp_path / "run" / "metrics.jsonl").read_text().count("\n") == 10, 60)
        save_file(*arguments)

    with monkeypatch.context() as patched:
        patched.setattr(checkpoints, "save_file", slow_disk)
        run = dualtrain.train(recipe, settings).dir
    assert checkpoint_steps(run) == [1, 10]
    assert largest_difference(load_file(path_of(run, 1)), load_file(path_of(expected, 1))) == 0


def test_too_little_disk_space_is_refused_before_step_1(recipe, tmp_path, monkeypatch):
    recipe = dualtrain.load_recipe(recipe, {"model.name": "test_resnet", "train.optimizer": "adamw", "train.epochs": 1})
    one = path_of(dualtrain.train(recipe, {"run.dir": tmp_path / "roomy"}).dir, 4).stat().st_size
    usage = shutil.disk_usage(tmp_path)
    # Two recent ones, the best, two from before the decay, and the one being written.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=6 * one - 1))
    with pytest.raises(dualtrain.UserError, match=r"free, and checkpoints need .*run.keep_checkpoints"):
        dualtrain.train(recipe)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
    assert dualtrain.train(recipe, ["run.keep_checkpoints=1"]).status == "finished"
