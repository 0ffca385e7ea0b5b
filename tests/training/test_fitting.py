import json

import pytest
import torch

import dualtrain
from dualtrain.layers.norm import GroupedNorm
from tests.support.results import largest_difference, read_log, read_summary, read_table, read_weights
from tests.support.tiny import tiny_recipe

SETTINGS = {"model.name": "test_efficientnet", "train.image_size": 64, "train.lr": 0.01, "train.norm_batch": 8}


def stage_of(run):
    return json.loads((run / "plan.json").read_text())["stages"][0]


@pytest.fixture(scope="module")
def undisturbed(tiny_shards, tmp_path_factory):
    return dualtrain.train(tiny_recipe(tiny_shards, tmp_path_factory.mktemp("undisturbed"), SETTINGS)).dir


@pytest.fixture
def run_out(monkeypatch):
    """Make the head's norm run out of memory in the given real passes, counted from 0. The trial is the first."""

    def arm(where, passes):
        forward, seen = GroupedNorm.forward, []

        def fail(*_):
            raise torch.OutOfMemoryError("injected")

        def failing(self, x, channels=None):
            output = forward(self, x, channels)
            real = type(x) is torch.Tensor and not x.is_meta and torch._C._current_graph_task_id() == -1
            if real and self.num_features == 256 and self.training == (where != "validation"):
                seen.append(None)
                if len(seen) - 1 in passes:
                    output.register_hook(fail) if where == "backward" else fail()
            return output

        monkeypatch.setattr(GroupedNorm, "forward", failing)

    return arm


@pytest.mark.slow
@pytest.mark.parametrize(("where", "at"), [("forward", 0), ("forward", 4), ("backward", 5), ("validation", 1)])
def test_running_out_of_memory_leaves_the_result_as_it_was(recipe, undisturbed, run_out, capsys, where, at):
    run_out(where, {at})
    run = dualtrain.train(recipe, SETTINGS).dir
    assert capsys.readouterr().err.count("Out of memory") == 1
    assert largest_difference(read_weights(run), read_weights(undisturbed)) < 1e-5
    assert [row["step"] for row in read_log(run)] == list(range(1, 9))
    predictions = [[row["prediction"] for row in read_table(each / "predictions.csv")] for each in (run, undisturbed)]
    assert predictions[0] == predictions[1]
    assert (stage_of(run)["tensor_bytes"] < stage_of(undisturbed)["tensor_bytes"]) == (where != "validation")


@pytest.mark.slow
def test_running_out_under_the_smallest_plan_ends_with_advice(recipe, run_out):
    run_out("forward", range(3, 1000))
    with pytest.raises(dualtrain.RunError, match="Out of memory under the smallest plan"):
        dualtrain.train(recipe, SETTINGS)


@pytest.mark.slow
def test_a_resume_keeps_the_saved_plan_until_a_hardware_key_changes(recipe, run_out):
    run_out("forward", {2})
    run = dualtrain.train(recipe, SETTINGS | {"run.stop_at_step": 2}).dir
    lowered = stage_of(run)
    assert lowered["savings"]["blocks"]
    dualtrain.train(recipe, SETTINGS | {"run.stop_at_step": 3})
    assert stage_of(run) == lowered
    dualtrain.train(recipe, SETTINGS | {"hardware.memory": "1GB"})
    assert not stage_of(run)["savings"]["blocks"]


@pytest.mark.slow
def test_the_smallest_plan_learns_the_same_in_the_memory_it_predicts(recipe, tmp_path):
    """One epoch, since parts add up in another order, and this small net multiplies rounding with each step."""
    undisturbed = dualtrain.train(recipe, SETTINGS | {"train.epochs": 1, "run.dir": tmp_path / "plain"}).dir
    run = dualtrain.train(recipe, SETTINGS | {"train.epochs": 1, "hardware.memory": "min"}).dir
    assert largest_difference(read_weights(run), read_weights(undisturbed)) < 1e-4
    peak = read_summary(run)["peak_device_bytes"]
    assert peak == pytest.approx(stage_of(run)["tensor_bytes"], rel=0.05)
    assert peak < 0.7 * read_summary(undisturbed)["peak_device_bytes"]


def test_when_nothing_fits_no_step_is_taken(recipe, tmp_path):
    with pytest.raises(dualtrain.UserError, match="needs at least"):
        dualtrain.train(recipe, {"hardware.memory": "10KB"})
    assert dualtrain.train(recipe, {"train.image_size": 12}).status == "finished"


def test_plan_json_is_what_the_plan_command_prints(recipe):
    printed = json.loads(json.dumps(dualtrain.plan(recipe).to_json()))
    assert printed == json.loads((dualtrain.train(recipe).dir / "plan.json").read_text())
