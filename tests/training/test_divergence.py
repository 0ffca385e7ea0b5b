import json

import pytest
import torch
from safetensors.torch import load_file

import dualtrain
from dualtrain.training.divergence import Divergence
from dualtrain.training.state import Progress
from dualtrain.training.step import Outcome
from tests.support.stage import checkpoint_steps


@pytest.mark.parametrize(
    "keys",
    [
        {"train.lr": 1e6, "train.optimizer": "adamw"},
        {"train.lr": 1e6, "train.optimizer": "adamw", "train.weight_decay": 0, "data.validation": None},
        {"train.lr": 1e30, "train.epochs": 1},
        {"train.lr": 1e6, "train.epochs": 1, "train.batch_size": 64, "data.validation": None},
        {"train.lr": 1e6, "run.stop_at_step": 2},
        {"train.lr": 300, "train.optimizer": "adamw", "train.weight_decay": 0},
    ],
)
def test_a_run_that_has_diverged_is_no_success(recipe, tmp_path, keys):
    with pytest.raises(dualtrain.RunError, match=r"has diverged.*lower train\.lr"):
        dualtrain.train(recipe, keys)
    assert not {"summary.json", "model.safetensors"} & {path.name for path in (tmp_path / "run").iterdir()}


def test_it_ends_early_and_keeps_the_last_sound_checkpoint(recipe, tmp_path):
    keys = {"stages": [{"epochs": 2}, {"epochs": 500, "lr": 1e6}], "train.optimizer": "adamw", "train.lr": 0.01}
    with pytest.raises(dualtrain.RunError, match="has diverged"):
        dualtrain.train(recipe, keys | {"run.checkpoint_every": "0s"})
    run = tmp_path / "run"
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["step"] < 30, "of 2,008"
    newest = load_file(run / f"checkpoints/step-{checkpoint_steps(run)[-1]:08d}.safetensors")
    assert checkpoint_steps(run)[-1] <= 8 and newest["model/head.weight"].abs().max() < 10
    again = dualtrain.train(recipe, {"model.init_from": run, "run.dir": tmp_path / "again"})
    assert again.status == "finished"


def watch():
    return Divergence(Progress(), 1000, {"weight"}, "", print)


def test_a_spike_or_one_validation_that_overflows_is_forgiven():
    divergence = watch()
    for step, loss in enumerate([2, *[1e4] * 9, 3, *[50] * 100, 1]):
        divergence.count(Outcome(True, loss, 1, 0, []), step)
    for finite in (False, True, False):
        divergence.count_validation(finite)
    divergence.check_last_steps()
    assert divergence.is_sound({"weight": torch.ones(1), "running_var": torch.tensor(1e9), "frozen": torch.tensor(1e9)})
    with pytest.raises(dualtrain.RunError, match="not finite in two validations"):
        divergence.count_validation(False)
