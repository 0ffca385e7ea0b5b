import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dualtrain
from tests.support.own_models import after_passes, assert_same
from tests.support.peak import allocated_peak

CLASSES = 24


class Segmenter(nn.Module):
    def __init__(self, after=lambda logits: logits, **options):
        super().__init__()
        self.classify, self.after, self.options = nn.Conv2d(3, CLASSES, 8, 8), after, options

    def forward(self, images, labels):
        logits = F.interpolate(self.classify(images), size=labels.shape[-2:], mode="bilinear")
        return F.cross_entropy(self.after(logits), labels, **self.options)


def batch(side=40):
    labels = torch.randint(CLASSES, (3, side, side))
    return torch.randn(3, 3, side, side, dtype=torch.float64), labels.where(labels != 5, -100)


def penalised(model, images, labels):
    loss = model(images := images.clone().requires_grad_(), labels)
    return loss + torch.autograd.grad(loss, images, create_graph=True)[0].square().sum()


@pytest.mark.parametrize(
    ("options", "run"),
    [
        ({}, None),
        ({}, penalised),
        ({"weight": torch.linspace(0.1, 2, CLASSES, dtype=torch.float64), "label_smoothing": 0.1}, None),
        ({"reduction": "sum"}, None),
        ({"reduction": "none"}, None),
        ({"after": lambda logits: logits.mul_(2)}, None),
    ],
)
def test_the_loss_and_its_gradients_are_torchs(options, run):
    plain, inputs = Segmenter(**options).double(), batch()
    dualtrain.fit_memory(fitted := copy.deepcopy(plain), inputs, "min")
    assert_same(after_passes(fitted, inputs, run=run), after_passes(plain, inputs, run=run))


def test_the_plan_counts_what_the_loss_really_takes_and_is_undone():
    model, (images, labels) = Segmenter().double(), batch(128)
    plan = dualtrain.fit_memory(model, (images,), "min", example_kwargs={"labels": labels})
    taken = allocated_peak(lambda: model(images.clone(), labels=labels.clone()).backward())
    assert plan.tensor_bytes == pytest.approx(taken, rel=0.05) and taken < 0.45 * plan.plain_bytes
    plan.undo()
    assert "forward" not in vars(model)


@pytest.mark.slow
def test_a_segformer_that_is_given_its_masks_fits_a_third():
    transformers = pytest.importorskip("transformers")
    sizes = {"depths": [1] * 4, "hidden_sizes": [8, 8, 16, 16], "num_attention_heads": [1] * 4}
    config = transformers.SegformerConfig(num_labels=40, decoder_hidden_size=64, **sizes)
    plain = transformers.SegformerForSemanticSegmentation(config).double()
    inputs = {"pixel_values": torch.randn(4, 3, 64, 64).double(), "labels": torch.randint(40, (4, 64, 64))}
    plan = dualtrain.fit_memory(fitted := copy.deepcopy(plain), inputs, "min")
    assert plan.tensor_bytes < plan.plain_bytes / 3
    assert_same(*(after_passes(each, (), run=lambda model: model(**inputs).loss) for each in (fitted, plain)))
