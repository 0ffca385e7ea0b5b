"""On 8 XLA replicas, a replayed run equals one that is traced at every step."""

from functools import cache

import numpy as np
import pytest
import torch

import dualtrain
from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.protocol import Traits
from dualtrain.layers.norm import Grouping
from dualtrain.loading.noise import with_noise
from dualtrain.models.optimizers import build_optimizer, set_learning_rate, set_momentum
from dualtrain.recipe.schema import Train
from dualtrain.training.flat_optimizer import FlatOptimizer, joined
from dualtrain.training.schedule import Pace
from dualtrain.training.startup import new_state
from dualtrain.training.step import Step
from dualtrain.training.traced_step import TracedStep
from tests.support.families import family_phase_model
from tests.support.results import largest_difference, read_log, read_summary, read_table, read_weights
from tests.support.scenarios import observations, train_all
from tests.support.tiny import SIDE, pack_tiny, tiny_pixels, tiny_recipe

ALL_AT_ONCE = {
    "model.name": "blocks_net",
    "model.args": {"drop_rate": 0.3},
    "augment": {"rotate": 10, "flip": "both"},
    "train": {
        "image_size": SIDE,
        "batch_size": 32,
        "optimizer": "adamw",
        "lr": 0.01,
        "schedule": "one_cycle",
        "ema": 0.9,
    },
    "stages": [{"epochs": 1, "freeze": 1, "norm_batch": 4}, {"epochs": 2, "norm_batch": 8}],
    "hardware": {"backend": "cpu", "memory": "min"},
}


@pytest.mark.xla
def test_with_dropout_recomputation_joined_norms_one_cycle_ema_stages_a_dropped_step_and_a_resume(tmp_path):
    def pixels(index):
        return np.full((SIDE, SIDE, 3), 255, np.uint8) if index == 5 else tiny_pixels(index)

    recipe = tiny_recipe(pack_tiny(tmp_path, 128, 16, pixels=pixels), "unused", ALL_AT_ONCE)
    lazy, replayed = tmp_path / "lazy", tmp_path / "replayed"
    parts = {
        "1-lazy": {"hardware.replay": False, "run.dir": lazy},
        "2-stopped": {"run.stop_at_step": 7, "run.dir": replayed},
        "3-resumed": {"run.dir": replayed},
    }
    said = train_all(
        "xla", tmp_path, {name: dualtrain.load_recipe(recipe, keys) for name, keys in parts.items()}, own_folders=True
    )
    assert "Resuming after step 7" in said and "traced at each call" not in said
    assert "whole block" in said and read_summary(replayed)["dropped_steps"] == read_summary(lazy)["dropped_steps"] == 3
    assert largest_difference(read_weights(replayed), read_weights(lazy)) < 1e-6
    assert [row["loss"] for row in read_log(replayed)] == pytest.approx(
        [row["loss"] for row in read_log(lazy)], abs=1e-6
    )
    scores = [[float(row["score_red"]) for row in read_table(run / "predictions.csv")] for run in (replayed, lazy)]
    assert (
        scores[0] == pytest.approx(scores[1], abs=1e-6) and len(set(read_summary(replayed)["replica_checksums"])) == 1
    )
    traces = {name: len(observations(tmp_path, name)[0]["passes"]) for name in parts}
    assert traces["2-stopped"] + traces["3-resumed"] < traces["1-lazy"]


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd", "momentum"])
def test_the_flat_update_equals_torchs_own_and_hands_its_state_back(name):
    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)).double()
        train = Train(optimizer=name, weight_decay=0.1)
        return model, build_optimizer(model, train, Traits("fp32"))

    (ours, flattened), (theirs, optimizer) = build(), build()
    twins = dict(zip(ours.parameters(), theirs.parameters(), strict=True))
    for frozen in (True, False):  # The second half has parameters with two numbers of steps behind them.
        for model in (ours, theirs):
            model[0].requires_grad_(not frozen)
        flat = FlatOptimizer(flattened)
        for rate, momentum in ((0.1, 0.9), (0.05, 0.8), (0.2, 0.95)):
            for parameter in flat.parameters:
                twins[parameter].grad = torch.randn_like(parameter)
            gradient, numbers = (
                joined(twins[each].grad for each in flat.parameters),
                torch.tensor([rate, momentum], dtype=torch.float64),
            )
            flat.step(gradient * torch.nan, *numbers, torch.tensor(False), None)
            flat.step(gradient, *numbers, torch.tensor(True), None)
            set_learning_rate(optimizer, rate)
            set_momentum(optimizer, momentum)
            optimizer.step()
        flat.close()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)
        torch.testing.assert_close(flattened.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
def test_it_takes_the_eager_steps_and_drops_one_that_is_not_finite(optimizer):
    keys = f"train.optimizer={optimizer}", "train.ema=0.9", "train.clip_grad=0.5", "train.image_size=32"
    phase_model, backend = (
        family_phase_model("resnet", *keys),
        EagerBackend(torch.device("cpu"), Traits("fp32"), "", bool),
    )
    batch = with_noise(phase_model.blank_batch(4, backend.staging))
    broken, ends = batch._replace(weights=torch.tensor([3e38, -3e38, 3e38, -3e38])), []
    for kind in (Step, TracedStep):
        state = new_state(phase_model.build(backend.traits), [phase_model], backend)
        step = kind(state, phase_model, backend, Grouping(), 1)
        results = [step(lambda each=each: [each], Pace(1e-3)) for each in (batch, broken, batch)]
        assert [result.read().applied for result in results] == [True, False, True]
        scores = step.scorer(False)(batch).detach()
        step.close()
        ends.append((scores, state.model.state_dict(), state.average.tensors))
    torch.testing.assert_close(*ends, atol=2e-4, rtol=1e-3)
    assert not torch.equal(ends[1][1]["fc.bias"], phase_model.build(backend.traits).fc.bias)


def test_each_validation_is_traced_anew_since_a_model_may_have_cached_tensors_for_the_last():
    class Recording(EagerBackend):
        def replayed(self, function, state, title):
            return cache(function)

    phase_model, backend = family_phase_model("resnet"), Recording(torch.device("cpu"), Traits("fp32"), "", bool)
    state = new_state(phase_model.build(backend.traits), [phase_model], backend)
    step = TracedStep(state, phase_model, backend, Grouping(), 1)
    batch = with_noise(phase_model.blank_batch(4, backend.staging))
    before = step.scorer(False)(batch)
    state.model.fc.bias.data += 1
    torch.testing.assert_close(step.scorer(False)(batch), before + 1)
