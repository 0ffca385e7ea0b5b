"""What each command that uses a device gives there, as arrays to compare with the CPU's."""

import numpy as np
import timm
import torch

import dualtrain
from dualtrain.backends.eager.tf32 import exact_as
from tests.support import network  # noqa: F401  It registers the model in a process of its own.
from tests.support.results import read_table
from tests.support.tasks import TASKS
from tests.support.tiny import tiny_recipe

COMMANDS = ("predict", "embed", "load", "explain", "batches", "fit_memory")
_MIXED = {"mixup": 0.4, "cutmix": 1, "erase": 0.5, "rotate": 20, "brightness": 0.1}


def train_on_the_cpu(table_shards, folder):
    """A run with a head of our own and input columns, so that there is more to place than images."""
    return dualtrain.train(tiny_recipe(table_shards, folder / "run", TASKS["inputs"] | {"train.epochs": 1})).dir


def results_on(run, shards, out, device, backend):
    """By command."""
    results = _by_backend(run, shards, out, backend) | _by_device(run, shards, out, device)
    return results | {"fit_memory": _fitted_gradients(device)}


def _by_backend(run, shards, out, backend):
    hardware = {"backend": backend, "precision": "fp32"}
    table = dualtrain.predict(run, shards, flips="both", **hardware).to_arrow()
    features = dualtrain.embed(run, out / f"{backend}.parquet", **hardware)
    return {"predict": table.column(table.num_columns - 1).to_numpy(), "embed": features.values}


def _by_device(run, shards, out, device):
    rows = read_table(shards.parent / "table.csv")[1:4]
    images = [shards.parent / "images" / row["image"] for row in rows]
    predictor = dualtrain.load(run, device=device, precision="fp32", flips="both")
    assert {each.device.type for each in predictor.module.parameters()} == {device}
    scores = predictor(images, {name: [row[name] for row in rows] for name in ("age", "side")})
    maps = dualtrain.explain(run, shards, out / f"maps-{device}", limit=2, device=device).maps
    recipe = tiny_recipe(shards, out / "unused", {"data.label": "label", "augment": _MIXED})
    pairs = [next(iter(dualtrain.batches(recipe, split=split, device=device))) for split in ("train", "validation")]
    assert {tensor.device.type for pair in pairs for tensor in pair} == {device}
    return {
        "load": scores,
        "explain": np.stack([each.heat for each in maps]),
        "batches": torch.cat([tensor.flatten().float() for pair in pairs for tensor in pair]).cpu().numpy(),
    }


def assert_alike(found, expected):
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(found, expected, atol=2e-3)


def _fitted_gradients(device):
    """Of a small ResNet under the smallest plan, which runs some layers in chunks."""
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", act_layer="silu", zero_init_last=False).to(device)
    images = torch.randn(8, 3, 64, 64).to(device)
    assert "a few images at a time" in str(dualtrain.fit_memory(model, (images,), "min"))
    with exact_as("fp32"):
        model(images).square().mean().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).cpu().numpy()
