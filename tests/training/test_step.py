from itertools import groupby

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import dualtrain
from tests.support.faults import for_planning
from tests.support.layouts import run
from tests.support.network import TinyNormNet
from tests.support.reference import train_plainly
from tests.support.results import largest_difference, read_log, read_summary, read_weights
from tests.support.tiny import pack_tiny, tiny_recipe, write_recipe

ONE_PASS = {"hardware.micro_batch": 16, "data.validation": None}


@pytest.fixture
def passes(monkeypatch):
    """The input and output of each training pass of the tiny network."""
    seen, forward = [], TinyNormNet.forward

    def recording(self, x):
        logits = forward(self, x)
        if self.training and type(x) is torch.Tensor and not x.is_meta and not for_planning():
            seen.append((x.detach().clone(), logits))
        return logits

    monkeypatch.setattr(TinyNormNet, "forward", recording)
    return seen


@pytest.mark.parametrize(
    "overrides",
    [
        {"train.norm_batch": 16},
        {"train.optimizer": "adamw", "train.lr": 0.01, "train.optimizer_args": {"betas": [0.8, 0.9], "eps": 1e-4}},
        {"train.freeze": ["stem", "plain"], "train.weight_decay": 0.3},
        {"run.seed": 7, "hardware.micro_batch": 16},
    ],
)
def test_the_recipes_keys_act_as_in_a_plain_loop(recipe, overrides):
    recipe = dualtrain.load_recipe(recipe, overrides)
    assert largest_difference(read_weights(dualtrain.train(recipe).dir), train_plainly(recipe).weights) < 1e-4


def test_an_unreadable_sample_adds_no_loss_and_the_divisor_stays_the_batch(tmp_path):
    recipe = tiny_recipe(pack_tiny(tmp_path), tmp_path / "run")
    tar, image = tmp_path / "shards/shard-000000.tar", (tmp_path / "images/0005.png").read_bytes()
    tar.write_bytes(tar.read_bytes().replace(image, bytes(len(image))))
    expected = train_plainly(recipe, unreadable=[5]).weights
    assert largest_difference(read_weights(dualtrain.train(recipe).dir), expected) < 1e-4


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [("auto", torch.float32, 1e-4), ("bf16", torch.bfloat16, 0.05), ("fp16", torch.float16, 0.01)],
)
def test_each_precision_computes_in_its_type_and_keeps_fp32_weights(recipe, passes, precision, dtype, tolerance):
    """With clipping, so that fp16 would go far astray if it clipped before unscaling."""
    recipe = dualtrain.load_recipe(recipe, {"hardware.precision": precision, "train.clip_grad": 0.5})
    weights = read_weights(dualtrain.train(recipe).dir)
    assert passes[-1][1].dtype == dtype
    assert {tensor.dtype for tensor in weights.values()} == {torch.float32, torch.int64}
    assert largest_difference(weights, train_plainly(recipe).weights) < tolerance


@pytest.mark.xla
def test_bf16_on_xla_replicas_is_near_fp32_but_not_it(recipe, tmp_path):
    recipe = dualtrain.load_recipe(recipe, {"hardware.precision": "bf16", "hardware.micro_batch": 2})
    run("xla", "train", write_recipe(tmp_path / "recipe.yaml", recipe))
    assert 1e-4 < largest_difference(read_weights(recipe.run.dir), train_plainly(recipe).weights) < 0.05
    assert len(set(read_summary(recipe.run.dir)["replica_checksums"])) == 1


def test_an_fp16_overflow_redoes_the_same_samples(recipe, passes, tmp_path, monkeypatch):
    def forward(self, x, plain=TinyNormNet.forward):
        logits = plain(self, x)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: gradient * 256 / 256)  # Exact, unless it overflows.
        return logits

    monkeypatch.setattr(TinyNormNet, "forward", forward)
    dualtrain.train(recipe, ONE_PASS | {"run.dir": tmp_path / "fp32"})
    batches = torch.stack([images for images, _ in passes[-10:]])
    passes.clear()
    result = dualtrain.train(recipe, ONE_PASS | {"hardware.precision": "fp16"})
    gaps = torch.stack([(batches - images).abs().flatten(1).amax(1) for images, _ in passes])
    tried = [row.argmin().item() for row in gaps if row.min() < 0.01]
    assert [step for step, _ in groupby(tried)] == list(range(10))
    assert len(tried) > 10, "some scales overflow"
    assert result.summary["dropped_steps"] == 0
    assert largest_difference(read_weights(result.dir), read_weights(tmp_path / "fp32")) < 0.01
    norms = [[row["grad_norm"] for row in read_log(folder)] for folder in (result.dir, tmp_path / "fp32")]
    assert norms[0] == pytest.approx(norms[1], rel=0.05)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_step_reads_the_device_once(recipe, passes, optimizer, precision):
    reads = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__", "__index__"):
                reads.append((len(passes), args[0].numel()))
            return function(*args, **(kwargs or {}))

    overrides = {"train.optimizer": optimizer, "hardware.precision": precision, "hardware.micro_batch": 4}
    with Reads():
        dualtrain.train(recipe, overrides | {"data.validation": None, "train.epochs": 1, "run.log_every": 100})
    in_steps_2_to_4 = [size for done, size in reads if len(passes) - 16 < done <= len(passes) - 4]
    assert len(in_steps_2_to_4) == 3
    assert max(in_steps_2_to_4) < 20


def test_a_16_bit_ramp_reaches_the_model_as_a_ramp(passes, tmp_path):
    ramp = np.linspace(0, 65535, 256).astype(np.uint16).reshape(16, 16)
    shards = pack_tiny(tmp_path, 16, 1, pixels=lambda _: ramp)
    dualtrain.train(tiny_recipe(shards, tmp_path / "run", {"data.validation.leaks": "allow"}))
    images = passes[-1][0].numpy()
    assert images.shape[1:] == (3, 16, 16)
    assert np.abs(images - (ramp / 65535 * 2 - 1)).max() < 1e-6
