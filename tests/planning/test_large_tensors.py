"""Plans for libraries that index tensors of over 2^31 elements wrongly. The limit is lowered, to keep traces small."""

import pytest
import timm
import torch
from torch import nn

import dualtrain
from dualtrain.backends.targets import named_target
from dualtrain.planning import large_tensors, phase_trace
from dualtrain.planning.planner import choose_phase
from tests.planning.test_planner import phase_model_of

H100 = named_target("h100", "auto")


def use(monkeypatch, cudnn, release):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    monkeypatch.setattr(large_tensors, "TorchVersion", lambda _: torch.torch_version.TorchVersion(release))


def lower_the_limit(monkeypatch, elements):
    for module in (large_tensors, phase_trace):
        monkeypatch.setattr(module, "MOST_ELEMENTS", elements)


def largest_input(name, size, is_wanted):
    """The elements that one image brings to the wanted layers."""
    model, sizes = timm.create_model(name).eval(), []
    for layer in filter(is_wanted, model.modules()):
        layer.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    model(torch.zeros(1, 3, size, size))
    return max(sizes)


def is_depthwise(layer):
    return isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1


@pytest.mark.parametrize(("cudnn", "micro_batch"), [(91002, 32), (91301, 8), (91500, 32)])
def test_a_depthwise_convolution_gets_a_smaller_micro_batch_on_a_broken_cudnn(monkeypatch, cudnn, micro_batch):
    use(monkeypatch, cudnn, "2.10.0")
    lower_the_limit(monkeypatch, 10 * largest_input("test_convnext", 64, is_depthwise))
    assert choose_phase(phase_model_of("test_convnext", 64), H100).micro_batch == micro_batch


@pytest.mark.slow
def test_a_norm_batch_that_is_too_large_for_max_pooling_runs_in_chunks_or_is_refused(monkeypatch):
    pooled = largest_input("test_resnet", 64, lambda layer: isinstance(layer, nn.MaxPool2d))
    phase_model = phase_model_of("test_resnet", 64)
    use(monkeypatch, 91002, "2.9.1+cu128")
    lower_the_limit(monkeypatch, 7 * pooled)
    plan = choose_phase(phase_model, H100)
    assert plan.micro_batch == 8 and plan.extra_compute > 0
    lower_the_limit(monkeypatch, 10)
    with pytest.raises(dualtrain.UserError, match=r"max-pooling would get over 2\^31 elements"):
        choose_phase(phase_model, H100)
    use(monkeypatch, 91002, "2.10.0+cu128")
    assert choose_phase(phase_model, H100).extra_compute == 0
