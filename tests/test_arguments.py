"""Arguments from the recipe for each kind of plugin, and optimizers and schedules of one's own."""

import pickle

import pytest
import torch

import dualtrain
from tests.support.results import largest_difference, read_log, read_weights
from tests.support.tiny import write_recipe


@pytest.fixture(autouse=True)
def _mine():
    @dualtrain.register("loss")
    def scaled(logits, truth, by: float):
        return -by * truth * logits.log_softmax(1)

    @dualtrain.register("optimizer")
    def heavy(groups, lr, momentum=0.5):
        return torch.optim.SGD(groups, lr, momentum, nesterov=True)

    dualtrain.register("optimizer", "flat")(
        lambda groups, lr: torch.optim.SGD([p for g in groups for p in g["params"]], lr)
    )
    dualtrain.register("metric", "constant")(lambda y_true, scores, value=0: value)
    dualtrain.register("augmentation", "dimmed")(lambda images, chances, *, by: images * by)
    dualtrain.register("schedule", "poly")(lambda share, power=1: (1 - share) ** power)


def call(name, **args):
    return {"name": name, "args": args}


def test_each_kind_gets_its_arguments(recipe, tmp_path):
    keys = {"train.weight_decay": 0, "train.warmup_epochs": 0, "train.schedule": call("poly", power=2)}
    own = {"task.loss": call("scaled", by=4), "train.lr": 0.025, "train.optimizer": call("heavy", momentum=0.9)}
    own |= {"augment.custom": call("dimmed", by=0.5), "model.mean": 0.25, "model.std": 0.25}
    own["task.metrics"] = [call("constant", value=7), call("top_k", k=1), call("top_k", k=3), "accuracy"]
    run, plain = dualtrain.train(recipe, keys | own), dualtrain.train(recipe, keys | {"run.dir": tmp_path / "plain"})
    assert largest_difference(read_weights(run.dir), read_weights(plain.dir)) < 1e-5
    assert [row["lr"] for row in read_log(plain.dir)] == pytest.approx([0.1 * (1 - n / 8) ** 2 for n in range(8)])
    assert [run.metrics[name] for name in ("constant", "top_k_1", "top_k_3")] == [7, run.metrics["accuracy"], 1]
    assert dualtrain.evaluate(run.dir, metrics="top_k_1").metrics["top_k_1"].value == run.metrics["accuracy"]
    with pytest.raises(dualtrain.UserError, match=r"task\.loss was .*4.* and is now .*5"):
        dualtrain.train(dualtrain.load_recipe(recipe, keys | own), ["task.loss.args.by=5"])


def test_arguments_survive_a_file_an_override_and_a_pickle(recipe, tmp_path):
    given = dualtrain.load_recipe(
        recipe, ["task.loss=scaled", "task.loss.args.by=1e-1", "model.name={name: a, args: {b: no}}"]
    )
    assert (given.task.loss, given.task.loss.args, given.model.args) == ("scaled", {"by": 0.1}, {"b": False})
    assert dualtrain.load_recipe(write_recipe(tmp_path / "r.yaml", given)) == pickle.loads(pickle.dumps(given)) == given
    assert dualtrain.load_recipe(given, ["task.loss.args.by=2"]) != given


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"task.loss": call("scaled", bye=1)}, "scaled takes no argument bye. It takes by. Did you mean by"),
        ({"task.loss": "scaled"}, "missing a required argument: 'by'"),
        ({"task.loss": call("scaled", by="much")}, "by is 'much': expected a valid number"),
        ({"task.loss": call("focal", gamma=1)}, "task.focal_gamma"),
        ({"task.loss": {"name": "scaled", "by": 1}}, "expected a name, or"),
        ({"task.metrics": call("top_k", k=2.0)}, "a whole number"),
        ({"train.optimizer": "flat", "train.lr_scale": {"head": 2}}, "would be lost"),
        ({"task.metrics": call("top_k", k=0)}, "greater than 0"),
        ({"task.metrics": call("recall", threshold=0.3)}, "takes no threshold here"),
        ({"train.optimizer": call("heavy", lr=1)}, "takes no argument lr"),
        ({"train.schedule": call("poly", power="high")}, "expected a number"),
        ({"train.schedule": "cosin"}, "Did you mean cosine"),
        ({"train.schedule": call("cosine", a=1)}, "keys of its own"),
        ({"augment.custom": call("dimmed", chances=1)}, "takes no argument chances"),
    ],
)
def test_wrong_ones_are_refused_before_step_1(recipe, tmp_path, keys, message):
    with pytest.raises(dualtrain.UserError, match=message):
        dualtrain.train(recipe, keys)
    assert not (tmp_path / "run/metrics.jsonl").exists()
