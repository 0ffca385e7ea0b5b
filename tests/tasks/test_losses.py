import math

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import sigmoid_focal_loss

import dualtrain
from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.targets import cpu_traits
from dualtrain.loading import draws
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.loader import empty_batch
from dualtrain.recipe.schema import ArcFace
from dualtrain.tasks.classification.exclusive import Multiclass
from dualtrain.tasks.classification.loss import class_margins, with_margin
from dualtrain.tasks.classification.yes_or_no import Binary, Multilabel
from dualtrain.tasks.encoding import Encoding
from dualtrain.tasks.objective import Objective
from dualtrain.tasks.regression.task import Regression

BACKEND = EagerBackend(torch.device("cpu"), cpu_traits("fp32"), "cpu", bool)
LOGITS, CLASSES = 2 * torch.randn(4, 3, generator=torch.Generator().manual_seed(0)), torch.tensor([2, 0, 1, 0])
SOFT = torch.tensor([[1, 0, 0], [0.2, 0.8, 0], [0, 0, 1], [0.5, 0, 0.5]])
THREE = Multiclass(["a", "b", "c"], [60, 30, 10], 100, indexed=True)


def loss(targets, logits, values, *overrides, share=0.0, weights=1):
    recipe = dualtrain.load_recipe(
        {"data": {"path": "x"}, "model": {"name": "x"}}, [f"task.kind={targets[0].kind}", *overrides]
    )
    shapes = Encoding(targets).target_shapes
    columns = values.float().view(4, -1).split([width for (width,) in shapes.values()], 1)
    batch = empty_batch(Canvas(1, 1, 1), 4, BACKEND.staging)._replace(targets=dict(zip(shapes, columns, strict=True)))
    batch.weights[:], batch.draws[..., draws.SHARE] = torch.tensor(weights), share
    return Objective(recipe, Encoding(targets), BACKEND)(logits, batch).item()


def test_cross_entropy_with_weights_smoothing_and_soft_labels_equals_torchs():
    weights = 100 / (3 * torch.tensor([60.0, 30, 10]))
    expected = F.cross_entropy(LOGITS, CLASSES, weights, reduction="sum", label_smoothing=0.1)
    assert loss([THREE], LOGITS, CLASSES, "task.class_weights=balanced", "train.label_smoothing=0.1") == pytest.approx(
        expected
    )
    assert loss([Multiclass(THREE.names)], LOGITS, SOFT) == pytest.approx(
        F.cross_entropy(LOGITS, SOFT, reduction="sum")
    )


def test_binary_and_multi_label_losses_equal_torchs():
    binary, first, truth = [Binary(["0", "1"])], LOGITS[:, :1], SOFT[:, :1]
    expected = F.binary_cross_entropy_with_logits(first, truth, pos_weight=torch.tensor(5), reduction="sum")
    assert loss(binary, first, truth, "task.class_weights={1: 5}") == pytest.approx(expected)
    expected = sigmoid_focal_loss(LOGITS, SOFT.round(), alpha=-1, gamma=2).mean(1).sum().item()
    assert loss([Multilabel(THREE.names)], LOGITS, SOFT.round(), "task.loss=focal") == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(("name", "function"), [("auto", F.mse_loss), ("l1", F.l1_loss), ("huber", F.huber_loss)])
def test_regression_losses_equal_torchs(name, function):
    assert loss([Regression(THREE.names)], LOGITS, SOFT, f"task.loss={name}") == pytest.approx(
        4 * function(LOGITS, SOFT)
    )


def test_a_blank_auxiliary_cell_adds_nothing():
    values = torch.stack([CLASSES.float(), torch.tensor([1, math.nan, 2, math.nan])], 1)
    expected = F.cross_entropy(LOGITS, CLASSES, reduction="sum")
    expected += 0.5 * F.cross_entropy(-LOGITS[::2], torch.tensor([1, 2]), reduction="sum")
    found = loss([THREE, THREE], torch.cat([LOGITS, -LOGITS], 1), values, "task.auxiliary=[{label: x, weight: 0.5}]")
    assert found == pytest.approx(expected)


def test_mixing_takes_the_neighbours_label_unless_it_is_unreadable():
    mixed = 0.7 * torch.eye(3)[CLASSES] + 0.3 * torch.eye(3)[CLASSES[[1, 0, 3, 2]]]
    expected = F.cross_entropy(LOGITS[:2], mixed[:2], reduction="sum") + F.cross_entropy(LOGITS[2], CLASSES[2])
    assert loss([THREE], LOGITS, CLASSES, "augment.mixup=1", share=0.3, weights=[1, 1, 1, 0]) == pytest.approx(expected)


def test_arcface_widens_the_true_angle_by_its_classs_margin_and_is_finite_at_the_poles():
    margins = torch.tensor(class_margins(ArcFace(margin=[0.1, 0.5]), THREE.counts)).float()
    assert margins[0] == pytest.approx(0.1) and 0.1 < margins[1] < 0.5 and margins[2] == pytest.approx(0.5)
    cosines = torch.tensor([[0.3, 0.2, 0.6], [1, 0, 0], [0, -1, 0]], requires_grad=True)
    result = with_margin(cosines, torch.eye(3)[[2, 0, 1]], margins)
    assert result[0].tolist() == pytest.approx([0.3, 0.2, math.cos(math.acos(0.6) + 0.5)])
    assert result[1, 0].item() == pytest.approx(math.cos(0.1), abs=1e-4) and result[2, 1] < -1
    result.sum().backward()
    assert cosines.grad.abs().max() < 10
