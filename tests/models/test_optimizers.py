import pytest
import torch
from timm.optim import get_optimizer_info, list_optimizers

import dualtrain
from dualtrain.backends.targets import cpu_traits
from dualtrain.models.optimizers import build_optimizer, check_optimizer
from dualtrain.recipe.schema import Train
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


@pytest.mark.filterwarnings("ignore")
def test_every_optimizer_takes_a_parameter_that_is_unfrozen_later():
    names = [
        name
        for name in list_optimizers(exclude_filters=["bnb*", "fused*"])
        if not get_optimizer_info(name).second_order
    ]
    assert len(names) > 30
    for name in [*names, "lookahead_adamw"]:
        toy = torch.nn.ParameterDict({"early": torch.eye(4) + 1, "late": torch.eye(4) + 1})
        optimizer = build_optimizer(toy, Train(optimizer=name, lr=0.1), cpu_traits("fp32"))
        for step in range(14):
            for parameter in list(toy.values())[: 1 + (step >= 7)]:
                parameter.grad = torch.arange(16.0).view(4, 4)
            optimizer.step()
            assert step >= 7 or torch.equal(toy["late"], torch.eye(4) + 1), name
        assert 0 < (toy["late"] - torch.eye(4) - 1).abs().max() < float("inf"), name


@pytest.mark.parametrize("name", ["adamw", "adam", "nadamw", "adopt", "lookahead_adamw"])
def test_checking_an_optimizer_asks_nothing_of_a_gpu(name, monkeypatch):
    def open_a_context():
        raise AssertionError("a context was opened")

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", open_a_context)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", open_a_context)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    with pytest.raises(AssertionError, match="a context was opened"):
        torch.optim.AdamW([torch.ones(1)]).step()
    check_optimizer(Train(optimizer=name))
