import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

import dualtrain
from dualtrain.training.schedule import Schedule


def paces(steps_per_epoch, stages=(), **keys):
    train = {"lr": 0.4, "schedule": "cosine", **keys}
    content = {"data": {"path": "x"}, "model": {"name": "x"}, "train": train, "stages": list(stages)}
    schedule = Schedule(dualtrain.load_recipe(content), 32 * steps_per_epoch)
    return [schedule.pace(step) for step in range(schedule.total_steps)]


def rates(steps_per_epoch, **keys):
    return [pace.lr for pace in paces(steps_per_epoch, **keys)]


def test_warm_up_and_cosine_equal_pytorchs_schedulers():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.4)
    parts = [LinearLR(optimizer, 1 / 15, total_iters=14), CosineAnnealingLR(optimizer, 25)]
    scheduler, expected = SequentialLR(optimizer, parts, [15]), []
    for _ in range(40):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates(10, epochs=4, warmup_epochs=1.5) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"epochs": 2, "warmup_epochs": 1, "schedule": "constant"}, [0.2, 0.4, 0.4, 0.4]),
        ({"epochs": 2, "warmup_epochs": 2}, [0.1, 0.2, 0.3, 0.4]),
        ({"epochs": 1, "warmup_epochs": 0.1}, [0.4, 0.2]),
    ],
)
def test_short_schedules_waste_no_step_at_rate_zero(keys, expected):
    assert rates(2, **keys) == pytest.approx(expected)


def test_wsd_equals_pytorchs_linear_rise_and_fall():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.4)
    parts = [LinearLR(optimizer, 1 / 5, total_iters=4), LinearLR(optimizer, 1, 0, total_iters=10)]
    scheduler, expected = SequentialLR(optimizer, parts, [30]), []
    for _ in range(40):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates(10, epochs=4, warmup_epochs=0.5, schedule="wsd", decay_share=0.25) == pytest.approx(expected)


@pytest.mark.parametrize("share", [0.01, 0.33, 0.9, 1])
def test_up_to_its_decay_wsd_takes_the_steps_of_any_longer_run(share):
    keys = {"warmup_epochs": 1, "decay_share": share}
    content = {"data": {"path": "x"}, "model": {"name": "x"}, "train": {"epochs": 2, **keys}}
    start = Schedule(dualtrain.load_recipe(content), 32 * 7).decay_start
    short, long = (rates(7, epochs=epochs, schedule="wsd", **keys) for epochs in (2, 3))
    assert start == int(14 * (1 - share)) and short[:start] == long[:start] and min(short) > 0


def test_one_cycle_follows_pytorchs_in_rate_and_momentum():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.4, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.4, total_steps=1000)
    for pace in paces(100, epochs=10, schedule="one_cycle"):
        group = optimizer.param_groups[0]
        assert (pace.lr, pace.momentum) == pytest.approx((group["lr"], group["momentum"]), abs=2e-3)
        optimizer.step()
        scheduler.step()


def test_step_falls_at_its_shares():
    assert rates(1, epochs=5, schedule="step", step_at=[0.4, 0.8]) == pytest.approx([0.4, 0.4, 0.04, 0.04, 0.004])


def test_one_schedule_spans_stages_of_other_batches_unless_each_is_to_have_its_own():
    stages = [{"epochs": 1}, {"epochs": 1, "batch_size": 64, "lr": 0.2}]
    cosine = [1, 0.96194, 0.85355, 0.69134, 0.5, 0.14645]
    assert rates(4, stages=stages) == pytest.approx([0.4 * c for c in cosine[:4]] + [0.2 * c for c in cosine[4:]], 1e-4)
    assert rates(4, stages=stages, schedule_per_stage=True)[3:] == pytest.approx([0.4 * 0.14645, 0.2, 0.1], 1e-4)
