import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

from dualtrain.recipe.schema import Train
from dualtrain.training.schedule import Schedule


def rates(steps_per_epoch, **keys):
    schedule = Schedule(Train(lr=0.4, **keys), steps_per_epoch)
    return [schedule.learning_rate(step) for step in range(schedule.total_steps)]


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
