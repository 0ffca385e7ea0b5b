"""Small real timm models, with dropout and stochastic depth on, and one training step of them."""

import torch

import dualtrain
from dualtrain.layers.blocks import compilable_blocks, find_blocks
from dualtrain.layers.norm import RunningStatistics
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.noise import with_noise
from dualtrain.memory.apply.channel_chunking import separable_front
from dualtrain.memory.apply.policy import BLOCK, CHANNEL_CHUNKS, CheckpointPolicy, apply_policy
from dualtrain.models.network import Network, place_model
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.tasks.objective import Objective

_RANDOM = {"drop_rate": 0.2, "drop_path_rate": 0.3}
FAMILIES = {
    "efficientnet": ("test_efficientnet", _RANDOM),
    "tf_efficientnet": ("test_efficientnet", _RANDOM | {"pad_type": "same"}),
    "resnet": ("test_resnet", _RANDOM | {"layers": [2, 1, 1, 1], "zero_init_last": False}),
    "convnext": ("test_convnext", _RANDOM | {"ls_init_value": 0.5}),
    "vit": ("test_vit", _RANDOM | {"proj_drop_rate": 0.1, "attn_drop_rate": 0.1, "depth": 3}),
    "densenet": ("densenet121", {"growth_rate": 8, "block_config": [2, 2], "proj_drop_rate": 0.1}),
}


def family_phase_model(family, *overrides):
    name, args = FAMILIES[family]
    content = {
        "data": {"path": "not-packed"},
        "model": {"name": name, "pretrained": False, "args": args},
        "train": {"image_size": 64, "batch_size": 4},
    }
    recipe = dualtrain.load_recipe(content, overrides)
    return PhaseModel.examine(recipe, 3, Canvas(3, *recipe.train.image_size))


def policy_for(model, strategy):
    """The rung on every block that can take it."""
    if isinstance(strategy, CheckpointPolicy):
        return strategy
    blocks = [name for name in find_blocks(model) if list(model.get_submodule(name).parameters())]
    if strategy in CHANNEL_CHUNKS:
        return CheckpointPolicy(
            {name: strategy if separable_front(model.get_submodule(name)) else BLOCK for name in blocks}
        )
    if strategy != "nested":
        return CheckpointPolicy(dict.fromkeys(blocks, strategy) if strategy else {})
    outer = tuple(
        (tuple(f"{name}.{child}" for child, _ in run.named_children()), BLOCK)
        for name, run in model.named_modules()
        if type(run) is torch.nn.Sequential and not any(f"{name}.".startswith(f"{block}.") for block in blocks)
    )
    assert outer
    return CheckpointPolicy(dict.fromkeys(blocks, BLOCK), outer)


def one_pass(phase_model, backend, strategy, seed=0, compiled=False):
    """Every trainable parameter's gradient and every buffer, after a pass and the statistics' update."""
    train = phase_model.recipe.train
    model = place_model(phase_model.build(backend.traits), backend)
    apply_policy(model, policy_for(model, strategy), backend, compilable_blocks(model) if compiled else ())
    grouping = phase_model.layout(1).grouping(train.batch_size, backend)
    statistics = RunningStatistics(model, grouping)
    batch = backend.place(with_noise(phase_model.blank_batch(train.batch_size, backend.staging)))
    network = Network(model, phase_model.recipe, backend, compiled).train()
    backend.end_step()
    backend.seed(seed)
    Objective(phase_model.recipe, phase_model.encoding, backend)(network(batch), batch).backward()
    if moments := statistics.collect():
        statistics.update(torch.cat(moments) / grouping.groups)
    backend.end_step()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {name: tensor.cpu() for name, tensor in (gradients | dict(model.named_buffers())).items()}


def assert_same_pass(found, expected, tolerance=1e-4):
    """Each tensor to a share of its own size; one that is zero but for rounding, to a share of the largest."""
    assert found.keys() == expected.keys()
    floor = 1e-2 * max(tensor.abs().max().item() for tensor in expected.values())
    for name, tensor in expected.items():
        assert (found[name] - tensor).abs().max() <= tolerance * max(tensor.abs().max().item(), floor), name


def compare_strategies(family, strategies, backend):
    """For a launcher: each rung against the plain pass, with a frozen stem and without. Returns how many it did."""
    compared = 0
    for freeze in (0, 3):
        phase_model = family_phase_model(family, f"train.freeze={freeze}")
        plain = one_pass(phase_model, backend, None)
        for strategy in strategies:
            assert_same_pass(one_pass(phase_model, backend, strategy), plain)
            compared += 1
    return compared
