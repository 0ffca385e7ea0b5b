import pytest
import torch

from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.targets import cpu_traits
from dualtrain.layers.blocks import find_blocks
from dualtrain.memory.apply.channel_chunking import separable_front
from dualtrain.memory.apply.policy import BLOCK, NORMS, CheckpointPolicy, apply_policy
from dualtrain.planning.planner import closest_phase
from tests.support.families import FAMILIES, assert_same_pass, family_phase_model, one_pass, policy_for
from tests.support.peak import allocated_peak

BACKEND = EagerBackend(torch.device("cpu"), cpu_traits("fp32"), "cpu", bool)
CASES = [(family, strategy) for family in FAMILIES for strategy in (NORMS, BLOCK, "nested")]
CASES += [(family, "chunks-3") for family in ("efficientnet", "tf_efficientnet")]
CASES += [(family, "parts-3") for family in ("efficientnet", "resnet", "convnext")]


@pytest.mark.parametrize("freeze", [0, 3])
@pytest.mark.parametrize(("family", "strategy"), CASES)
def test_a_strategy_changes_no_gradient_and_no_buffer(family, strategy, freeze):
    phase_model = family_phase_model(family, f"train.freeze={freeze}")
    assert_same_pass(one_pass(phase_model, BACKEND, strategy), one_pass(phase_model, BACKEND, None))


@pytest.mark.parametrize("strategy", [NORMS, BLOCK, "chunks-3"])
def test_strategies_are_exact_with_several_norm_groups_in_a_pass(strategy):
    phase_model = family_phase_model("efficientnet", "train.norm_batch=2")
    assert_same_pass(one_pass(phase_model, BACKEND, strategy), one_pass(phase_model, BACKEND, None))


def test_the_comparison_notices_other_dropout_masks():
    phase_model = family_phase_model("vit")
    with pytest.raises(AssertionError):
        assert_same_pass(one_pass(phase_model, BACKEND, BLOCK, seed=1), one_pass(phase_model, BACKEND, None))


@pytest.mark.slow
def test_each_strategy_takes_less_memory_than_the_one_before():
    phase_model = family_phase_model("efficientnet", "model.name=efficientnet_b0", "train.image_size=192")
    peaks = [allocated_peak(lambda r=r: one_pass(phase_model, BACKEND, r)) for r in (None, NORMS, BLOCK, "chunks-6")]
    assert peaks == sorted(set(peaks), reverse=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_smallest_plan_changes_no_gradient_and_no_buffer(family):
    policy = closest_phase(family_phase_model(family, "train.image_size=512"), BACKEND.target(), 0).policy
    phase_model = family_phase_model(family)
    assert policy != CheckpointPolicy()
    assert_same_pass(one_pass(phase_model, BACKEND, policy), one_pass(phase_model, BACKEND, None), 1e-3)


def test_undoing_leaves_the_model_as_it_was():
    phase_model = family_phase_model("efficientnet")
    model = phase_model.build(BACKEND.traits)
    names = list(model.state_dict())
    undo = apply_policy(model, policy_for(model, "chunks-3"), BACKEND)
    assert list(model.state_dict()) == names
    undo()
    assert not any("forward" in vars(module) for module in model.modules())


def test_blocks_are_those_that_timm_repeats():
    model = family_phase_model("convnext").build(BACKEND.traits)
    blocks = list(find_blocks(model))
    assert blocks[:3] == ["stem", "stages.0.downsample", "stages.0.blocks.0"]
    assert not any(separable_front(model.get_submodule(name)) for name in blocks)
    assert CheckpointPolicy().describe() == "nothing"
