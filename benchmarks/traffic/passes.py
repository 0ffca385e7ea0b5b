"""One training pass on fake tensors, as plain PyTorch runs it."""

import timm
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import dualtrain
from benchmarks.traffic.kernels import Counter, Kernel
from dualtrain.backends.protocol import Target
from dualtrain.backends.tracing import TracingBackend
from dualtrain.loading.decoding import Canvas
from dualtrain.models.network import Network
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.phase_trace import make_fake
from dualtrain.recipe.loading import Overrides
from dualtrain.transforms.preprocessor import memory_format

CLASSES = 2
AUGMENT = {"crop_scale": [0.6, 1], "flip": "horizontal", "rotate": 10, "brightness": 0.2, "contrast": 0.2, "erase": 0.2}


def phase_model_of(model: str, size: int, micro_batch: int, overrides: Overrides = ()) -> PhaseModel:
    content = {
        "data": {"path": "unused"},
        "model": {"name": model, "pretrained": False},
        "augment": AUGMENT,
        "train": {"image_size": size, "batch_size": micro_batch, "norm_batch": micro_batch},
        "hardware": {"micro_batch": micro_batch, "compile": True},
    }
    recipe = dualtrain.load_recipe(content, overrides)
    return PhaseModel.examine(recipe, CLASSES, Canvas(3, *recipe.train.image_size))


def plain_kernels(phase_model: PhaseModel, target: Target) -> list[Kernel]:
    """timm's model as it comes, channels last and under autocast, after dualtrain's uncompiled input handling."""
    recipe, backend, mode = phase_model.recipe, TracingBackend(target), FakeTensorMode(allow_non_fake_inputs=True)
    sized = (
        {"img_size": recipe.train.image_size}
        if timm.get_pretrained_cfg_value(recipe.model.name, "fixed_input_size")
        else {}
    )
    with torch.device("meta"):
        model = timm.create_model(recipe.model.name, num_classes=CLASSES, **sized, **recipe.model.args)
    with mode:
        make_fake(model, memory_format(backend.traits))
        batch = phase_model.blank_batch(recipe.train.norm_group, backend.staging)
        network, labels = Network(model, recipe, backend).train(), batch.targets["label"][:, 0].long()
        with Counter() as counter:
            with counter.counting_as("input"):
                images = network.images(batch)
            with backend.autocast():
                logits = model(images)
            torch.nn.functional.cross_entropy(logits.float(), labels).backward()
    return counter.kernels
