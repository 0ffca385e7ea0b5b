from dataclasses import replace

import pytest
import torch

from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.targets import cpu_traits
from dualtrain.errors import RunError
from dualtrain.loading.noise import with_noise
from dualtrain.training.trial import attempt
from dualtrain.training.trial.agreement import Reference
from dualtrain.training.trial.attempt import Attempt
from tests.support.families import family_phase_model


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    monkeypatch.setattr(attempt, "_pass_seconds", lambda *_: 1.0)


def measured(family, precision, *overrides, is_plain=False, **traits):
    backend = EagerBackend(torch.device("cpu"), replace(cpu_traits(precision), **traits), "cpu", bool)
    phase_model = family_phase_model(family, *overrides)
    batches = [with_noise(phase_model.blank_batch(4, backend.staging))]
    return Attempt(phase_model, backend.target(), phase_model.build(backend.traits).state_dict(), batches, is_plain)(
        backend
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["efficientnet", "resnet", "convnext", "densenet"])
def test_in_16_bits_other_rounding_agrees_and_each_halved_gradient_does_not(family):
    plain = measured(family, "bf16", is_plain=True)
    other = measured(family, "fp32", "hardware.memory=min", "hardware.micro_batch=4").results
    assert plain.reference.disagreement(other) is None
    weights = [name for name, tensor in other.items() if name.endswith("weight") and tensor.dim() > 1 and tensor.any()]
    missed = [name for name in weights if not plain.reference.disagreement(other | {name: other[name] / 2})]
    assert len(weights) > 5 and missed == []


def test_a_branch_that_starts_at_zero_is_compared_too():
    results = measured("resnet", "fp32", "model.args.zero_init_last=true", "model.args.drop_path_rate=0").results
    assert results["the gradient of layer1.0.conv1.weight"].any()


def test_other_input_pixels_other_masks_and_nan_disagree():
    plain = measured("vit", "fp32", is_plain=True)
    assert plain.reference.disagreement(measured("vit", "fp32", sparse_resampling=False).results) is None
    assert "input 0 of patch_embed" in plain.reference.disagreement(
        plain.results | {"input 0 of patch_embed": plain.results["input 0 of patch_embed"].flip(3)}
    )
    assert plain.reference.disagreement(measured("vit", "fp32", "model.args.proj_drop_rate=0.2").results)
    assert "the loss" in plain.reference.disagreement(plain.results | {"the loss": torch.tensor([torch.nan])})


def test_a_comparison_that_could_not_fail_is_refused():
    with pytest.raises(RunError, match="no comparison would mean anything"):
        Reference.of({"gradient": torch.ones(9)}, [{"gradient": torch.full([9], 1.3)}], "bf16")
