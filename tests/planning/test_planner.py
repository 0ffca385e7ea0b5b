import re

import pytest
import torch

import dualtrain
from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.targets import TARGET_NAMES, cpu_traits, named_target
from dualtrain.loading.decoding import Canvas
from dualtrain.memory.apply.policy import CheckpointPolicy
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.planner import choose_phase, closest_phase
from tests.support.families import family_phase_model
from tests.support.peak import allocated_peak
from tests.support.steps import fake_step_peak, real_steps

BACKEND = EagerBackend(torch.device("cpu"), cpu_traits("fp32"), "cpu", bool)


def phase_model_of(model, size, *overrides):
    content = {
        "data": {"path": "not-packed"},
        "model": {"name": model, "pretrained": False},
        "train": {"image_size": size, "batch_size": 32, "norm_batch": 8},
    }
    return PhaseModel.examine(dualtrain.load_recipe(content, overrides), 2, Canvas(3, size, size))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "memory"), [(64, "auto"), (128, "min"), (224, "auto")])
@pytest.mark.parametrize("family", ["efficientnet", "resnet", "convnext", "vit"])
def test_tensor_bytes_are_within_5_percent_of_a_real_step(family, size, memory):
    phase_model = family_phase_model(
        family, f"train.image_size={size}", "train.batch_size=8", f"hardware.memory={memory}"
    )
    stage = choose_phase(phase_model, BACKEND.target())
    assert stage.tensor_bytes == pytest.approx(
        allocated_peak(lambda: real_steps(phase_model, stage, BACKEND)), rel=0.05
    )


@pytest.mark.slow
def test_b2_at_1024_px_fits_0_8_gb_with_exact_checkpointing():
    stage = choose_phase(phase_model_of("efficientnet_b2", 1024, "hardware.memory=min"), named_target("t4", "auto"))
    assert (stage.micro_batch, stage.accumulation) == (8, 4)
    assert stage.tensor_bytes <= 0.8e9


@pytest.mark.slow
@pytest.mark.parametrize("family", ["efficientnet", "densenet"])
def test_stand_ins_weigh_what_every_operator_of_the_smallest_plan_does(family):
    phase_model = family_phase_model(family, "train.image_size=1024", "train.norm_batch=4", "train.batch_size=8")
    stage = closest_phase(phase_model, named_target("t4", "auto"), 0)
    assert "a few images at a time" in stage.describe()
    assert fake_step_peak(phase_model, stage, named_target("t4", "auto")) == pytest.approx(stage.tensor_bytes, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "size", "name", "batch", "norm_batch"),
    [
        ("tf_efficientnet_b7", 768, "tpu-v3-8", 128, 16),
        ("convnext_base", 1024, "t4", 32, 8),
        ("efficientnet_b2", 2048, "t4", 32, 8),
        ("efficientnet_b2", 3072, "t4", 32, 8),
        ("densenet121", 1536, "t4", 32, 8),
    ],
)
def test_large_recipes_have_plans_that_their_real_step_keeps(model, size, name, batch, norm_batch):
    phase_model = phase_model_of(model, size, f"train.batch_size={batch}", f"train.norm_batch={norm_batch}")
    target = named_target(name, "auto")
    stage = choose_phase(phase_model, target)
    peak = fake_step_peak(phase_model, stage, target)
    assert peak == pytest.approx(stage.tensor_bytes, rel=0.05)
    assert peak <= stage.predicted_bytes <= target.capacity_bytes


@pytest.mark.slow
def test_tighter_budgets_are_kept_at_a_rising_cost():
    def stage(memory):
        phase_model = family_phase_model("efficientnet", "train.image_size=512", f"hardware.memory={memory}")
        return choose_phase(phase_model, BACKEND.target())

    plain, smallest = stage("auto"), stage("min")
    assert (plain.policy, plain.extra_compute) == (CheckpointPolicy(), 0)
    budgets = [
        int(smallest.tensor_bytes + share * (plain.tensor_bytes - smallest.tensor_bytes)) for share in (0.9, 0.3)
    ]
    loose, tight = (stage(f"{budget}B") for budget in budgets)
    assert loose.predicted_bytes <= budgets[0] and tight.predicted_bytes <= budgets[1]
    assert 0 < loose.extra_compute < tight.extra_compute < smallest.extra_compute
    assert "a few images" in smallest.describe() and "a few images" not in loose.describe() + tight.describe()


def test_without_batch_statistics_a_smaller_micro_batch_comes_before_recomputing():
    plain = choose_phase(family_phase_model("vit", "train.batch_size=16", "train.image_size=224"), BACKEND.target())
    overrides = "train.batch_size=16", "train.image_size=224", f"hardware.memory={plain.tensor_bytes * 0.6:.0f}B"
    halved = choose_phase(family_phase_model("vit", *overrides), BACKEND.target())
    assert (plain.micro_batch, halved.micro_batch, halved.policy) == (16, 8, CheckpointPolicy())


@pytest.mark.slow
def test_a_frozen_prefix_keeps_nothing():
    def activations(freeze):
        phase_model = phase_model_of("efficientnet_b2", 1024, f"train.freeze={freeze}")
        return choose_phase(phase_model, named_target("t4", "auto")).activation_bytes

    # The figures of a separate count with fake tensors, without dualtrain.
    assert activations(0) == pytest.approx(10.9e9, rel=0.03)
    assert activations(100) == pytest.approx(3.9e9, rel=0.03)


@pytest.mark.slow
def test_compiling_keeps_less_and_so_recomputes_hardly_a_block_within_4_7_gb():
    def stage(*keys):
        return choose_phase(
            phase_model_of("efficientnet_b2", 1024, "hardware.compile=true", *keys), named_target("t4", "auto")
        )

    # Inductor's own buffers peak at 6.8 GB in benchmarks.traffic, where eager's take 10.9.
    assert 6.7e9 < stage().activation_bytes < 7.2e9
    assert (
        len([strategy for strategy in stage("hardware.memory=4.7GB").policy.blocks.values() if strategy != "norms"])
        <= 1
    )


@pytest.mark.slow
def test_a_refusal_lists_changes_that_do_fit():
    settings = "train.image_size=512", "train.batch_size=8", "hardware.memory=100MB"
    with pytest.raises(dualtrain.UserError, match=r"needs at least .* has 100\.0 MB") as refusal:
        choose_phase(family_phase_model("resnet", *settings), BACKEND.target())
    remedies = dict(re.findall(r"^  (\S+): ([\d.]+) MB$", str(refusal.value), re.MULTILINE))
    assert {change.split("=")[0] for change in remedies} >= {"train.norm_batch", "train.image_size"}
    for change, megabytes in remedies.items():
        stage = choose_phase(family_phase_model("resnet", *settings, change), BACKEND.target())
        assert float(megabytes) <= 100 and stage.predicted_bytes <= 100e6


@pytest.mark.parametrize("name", TARGET_NAMES)
def test_every_named_target_has_a_plan_with_overhead(name):
    target = named_target(name, "auto")
    stage = choose_phase(phase_model_of("tiny_norm_net", 64), target)
    assert stage.micro_batch * stage.accumulation * target.replicas == 32
    assert stage.tensor_bytes < stage.predicted_bytes


@pytest.mark.slow
def test_a_model_with_checkpoints_of_its_own_still_has_a_plan():
    phase_model = family_phase_model("densenet", "model.args.memory_efficient=true", "hardware.memory=min")
    stage = choose_phase(phase_model, BACKEND.target())
    assert "whole blocks" in stage.describe()
    assert stage.tensor_bytes == pytest.approx(
        allocated_peak(lambda: real_steps(phase_model, stage, BACKEND)), rel=0.05
    )


def test_a_gpu_keeps_layer_norm_in_fp32_where_the_cpu_does_not():
    on_cpu = EagerBackend(torch.device("cpu"), cpu_traits("bf16"), "cpu", bool).target()
    phase_model = family_phase_model("convnext", "train.image_size=256")
    gpu, cpu = (choose_phase(phase_model, target).activation_bytes for target in (named_target("l4", "auto"), on_cpu))
    assert gpu > 1.05 * cpu
