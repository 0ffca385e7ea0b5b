import pytest

import dualtrain
from tests.support.results import read_log


@pytest.mark.parametrize("name", ["AdamW", "lamb", "lion", "rmsproptf", "adafactor", "muon", "lookahead_adamw"])
def test_timms_optimizers_lower_the_loss(recipe, name):
    run = dualtrain.train(recipe, {"train.optimizer": name, "train.lr": 0.05, "hardware.micro_batch": 16})
    first, *_, last = read_log(run.dir)
    assert last["loss"] < 0.9 * first["loss"]
    assert run.summary["dropped_steps"] == 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.optimizer=adahessian", "second derivatives"),
        ("train.optimizer_args.fused=true", "the backend chooses it"),
        ("train.optimizer_args.momentum=high", "train.optimizer_args"),
    ],
)
def test_an_optimizer_that_cannot_run_is_refused(recipe, override, message):
    with pytest.raises(dualtrain.UserError, match=message):
        dualtrain.train(recipe, [override])
