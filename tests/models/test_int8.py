import pytest
import torch

import dualtrain
from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.targets import cpu_traits
from dualtrain.memory.apply.policy import CheckpointPolicy
from dualtrain.planning.planner import choose_phase
from tests.support.families import family_phase_model, one_pass
from tests.support.peak import allocated_peak
from tests.support.results import largest_difference, read_weights
from tests.support.steps import real_steps
from tests.support.tiny import tiny_recipe

BACKEND = EagerBackend(torch.device("cpu"), cpu_traits("fp32"), "cpu", bool)


@pytest.mark.parametrize("family", ["efficientnet", "resnet", "convnext", "vit"])
def test_gradients_point_the_same_way_and_statistics_are_untouched(family):
    exact, rough = (
        one_pass(family_phase_model(family, f"train.int8_activations={on}"), BACKEND, None) for on in (0, 1)
    )
    assert all(torch.equal(rough[name], exact[name]) for name in exact if "running" in name)
    names = [name for name in exact if "running" not in name and "tracked" not in name]
    exact, rough = (torch.cat([each[name].flatten() for name in names]) for each in (exact, rough))
    assert 0 < (rough - exact).norm() < 0.02 * exact.norm()


def test_it_saves_memory_and_recomputes_nothing():
    plain = choose_phase(family_phase_model("efficientnet", "train.image_size=224"), BACKEND.target())
    overrides = "train.image_size=224", "train.int8_activations=true", "hardware.memory=min"
    phase_model = family_phase_model("efficientnet", *overrides)
    stage = choose_phase(phase_model, BACKEND.target())
    assert stage.policy == CheckpointPolicy() and stage.activation_bytes < 0.7 * plain.activation_bytes
    # Quantising happens inside operators, whose scratch space the independent count leaves out.
    assert allocated_peak(lambda: real_steps(phase_model, stage, BACKEND)) <= stage.tensor_bytes


def test_the_micro_batch_does_not_change_the_result(tiny_shards, tmp_path):
    def weights(size):
        overrides = ["train.int8_activations=true", f"hardware.micro_batch={size}"]
        return read_weights(dualtrain.train(tiny_recipe(tiny_shards, tmp_path / str(size), overrides)).dir)

    assert largest_difference(weights(4), weights(16)) < 1e-3
