"""LoRA, rates by part, blank labels and weights, each against a plain PyTorch loop."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import dualtrain
from dualtrain.loading.sampler import SampleOrder
from dualtrain.models.lora import add_lora, merged
from dualtrain.recipe.schema import Lora
from tests.support.reference import read_image
from tests.support.results import largest_difference, read_table, read_weights
from tests.support.tables import table_row, write_table
from tests.support.tiny import CLASSES, tiny_recipe

ROWS = [table_row(index) for index in range(96)]
ARGS = {"depth": 2, "patch_size": 8}
VIT = {"model.name": "test_vit", "model.args": ARGS, "train.schedule": "constant", "train.warmup_epochs": 0}
VIT |= {"train.weight_decay": 0, "train.lr": 0.02, "hardware.micro_batch": 4}
LABELS = torch.tensor([CLASSES.index(row["label"]) for row in ROWS])


def vit(outputs):
    torch.manual_seed(0)
    return timm.create_model("test_vit", num_classes=outputs, img_size=16, **ARGS)


def plain_loop(model, shards, loss, groups=None):
    images = torch.stack([read_image(shards.parent / "images" / row["image"]) for row in ROWS]).float() * 2 - 1
    optimizer = torch.optim.SGD(groups or model.parameters(), 0.02, momentum=0.9, nesterov=True)
    for step in range(8):
        batch = torch.from_numpy(SampleOrder(np.arange(64), 16, 0).batch(step))
        optimizer.zero_grad()
        loss(model(images[batch]), batch).backward()
        optimizer.step()
    return model.state_dict()


def cross_entropy(logits, batch):
    return F.cross_entropy(logits, LABELS[batch])


def trained(shards, folder, keys):
    return dualtrain.train(tiny_recipe(shards, folder / "run", VIT | keys))


def test_the_narrowest_pattern_sets_each_rate_and_frozen_patterns_stay(table_shards, tmp_path):
    keys = {"train.lr_scale": {"blocks.*.attn": 3, "backbone": 0.1}, "train.lr_scale.blocks.1.attn.proj": 0.5}
    run, model = trained(table_shards, tmp_path, keys | {"train.freeze": "blocks.*.mlp"}), vit(3)
    factors = {"head": 1, "blocks.1.attn.proj": 0.5, ".attn.": 3, ".mlp.": 0, "": 0.1}
    groups = [
        {"params": [each], "lr": 0.02 * next(factor for part, factor in factors.items() if part in name)}
        for name, each in model.named_parameters()
    ]
    assert largest_difference(read_weights(run.dir), plain_loop(model, table_shards, cross_entropy, groups)) < 1e-5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train.lr_scale": {"block.*": 2}}, r"train.lr_scale: the model has no block\.\*"),
        ({"train.freeze": ["blocks.*.attn", "attn"]}, r"no attn\..*Did you mean \*\.attn"),
        ({"model.lora": {"layers": "blocks.*.norm1"}}, "holds no linear layer"),
        ({"model.lora": {}, "model.name": "test_resnet", "model.args": {}}, "Name its convolutions"),
    ],
)
def test_a_pattern_that_matches_nothing_is_refused(table_shards, tmp_path, keys, message):
    with pytest.raises(dualtrain.UserError, match=message):
        trained(table_shards, tmp_path, keys)


class Updated(nn.Module):
    def __init__(self, layer, down):
        super().__init__()
        self.down, self.up = nn.Parameter(down), nn.Parameter(torch.zeros(layer.out_features, len(down)))

    def forward(self, weight):
        return weight + 4 * self.up @ self.down


def test_lora_equals_a_reparametrised_model_and_timm_loads_the_result(table_shards, tmp_path):
    lora = {"rank": 2, "alpha": 8, "layers": ["blocks.*.attn"]}
    run, model = trained(table_shards, tmp_path, {"model.lora": lora}), vit(3).requires_grad_(False)
    add_lora(start := vit(3), Lora(**lora), 0)
    layers = {f"blocks.{n}.attn.{part}": None for n in (0, 1) for part in ("qkv", "proj")}
    for name in layers:
        layer = layers[name] = model.get_submodule(name)
        down = start.get_submodule(name).lora_a.detach()
        nn.utils.parametrize.register_parametrization(layer, "weight", Updated(layer, down))
    model.head.requires_grad_()
    plain_loop(model, table_shards, cross_entropy)
    for layer in layers.values():
        nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert largest_difference(read_weights(run.dir), model.state_dict()) < 1e-5
    assert (layers["blocks.0.attn.qkv"].weight - start.blocks[0].attn.qkv.weight).abs().max() > 1e-4


def test_a_lora_run_predicts_as_it_validated_while_unfinished_finished_and_repaired(table_shards, tmp_path):
    keys = {"model.lora": {}, "train.ema": 0.5, "train.lr": 0.1, "run.drop_checkpoints": True}
    image = [table_shards.parent / "images/0064.png"]
    stopped = trained(table_shards, tmp_path, keys | {"run.stop_at_step": 4})
    early = dualtrain.load(stopped.dir)(image)
    run = trained(table_shards, tmp_path, keys)
    rows, weights = read_table(run.dir / "predictions.csv"), read_weights(run.dir)
    scores = [float(rows[0][f"score_{name}"]) for name in CLASSES]
    assert dualtrain.load(run.dir)(image)[0] == pytest.approx(scores, abs=1e-5) != early[0]
    (run.dir / "predictions.csv").unlink()
    trained(table_shards, tmp_path, keys)
    assert largest_difference(read_weights(run.dir), weights) == 0
    assert float(read_table(run.dir / "predictions.csv")[0]["score_red"]) == pytest.approx(scores[2], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "args", "layers"),
    [("test_resnet", {}, ["layer*"]), ("beit_base_patch16_224", {"depth": 1, "embed_dim": 24, "img_size": 32}, [])],
)
def test_every_update_is_used_and_merges_exactly(name, args, layers):
    model, images = timm.create_model(name, **args).eval(), torch.rand(2, 3, 32, 32)
    add_lora(model, Lora(layers=layers), 0)
    for key, parameter in model.named_parameters():
        if key.endswith(("lora_b", "bn2.weight", "bn3.weight", "head.weight")):
            nn.init.normal_(parameter, std=0.3)
    plain = timm.create_model(name, **args).eval()
    plain.load_state_dict(merged(model.state_dict()))
    torch.testing.assert_close(model(images), plain(images), atol=1e-4, rtol=1e-4)


def test_uncertain_labels_blanks_and_weights(table_shards, tmp_path):
    from sklearn.metrics import roc_auc_score

    cells = np.array([["1.0", "0.0", "-1.0", ""][n * (1 + at) // (1 + 2 * at) % 4] for n in range(96) for at in (0, 1)])
    cells, weights = cells.reshape(96, 2), torch.arange(96) % 5 / 2
    rows = [
        {"image": row["image"], "a": a, "b": b, "w": w}
        for row, (a, b), w in zip(ROWS, cells, weights.tolist(), strict=True)
    ]
    keys = {"data.table": write_table(tmp_path / "t.csv", rows), "data.label": ["a", "b"], "task.kind": "multilabel"}
    keys |= {"data.label_map": {-1: None, None: 0, "b": {-1: 0.7}}, "data.weight": "w"}
    run = trained(table_shards, tmp_path, keys)
    truth, known = torch.tensor((cells == "1.0") + 0.7 * (cells == "-1.0")).float(), (cells != "-1.0") | [False, True]

    def loss(logits, batch):
        each = F.binary_cross_entropy_with_logits(logits, truth[batch], reduction="none")
        return (each * torch.from_numpy(known)[batch] * weights[batch, None]).mean()

    assert largest_difference(read_weights(run.dir), plain_loop(vit(2), table_shards, loss)) < 1e-5
    scores = np.array(
        [[float(row[f"score_{name}"]) for name in "ab"] for row in read_table(run.dir / "predictions.csv")]
    )
    areas = [roc_auc_score(truth[64:, at][known[64:, at]] > 0.5, scores[known[64:, at], at]) for at in (0, 1)]
    assert run.metrics["roc_auc"] == pytest.approx(np.mean(areas))
    raw = dualtrain.evaluate(
        run.dir, write_table(tmp_path / "new.csv", rows[64:]), images=table_shards.parent / "images"
    )
    renamed = write_table(
        tmp_path / "other.csv", [{"image": row["image"], "x": row["a"], "y": row["b"]} for row in rows[64:]]
    )
    other = dualtrain.evaluate(run.dir, renamed, images=table_shards.parent / "images", label="x,y")
    for result in (dualtrain.evaluate(run.dir), raw, other):
        for name in ("roc_auc", "loss"):
            assert result.metrics[name].low < result.metrics[name].value == pytest.approx(run.metrics[name], abs=1e-5)


def test_balancing_does_not_take_blank_labels_for_a_rare_class(table_shards, tmp_path):
    rows = [row | {"label": row["label"] * (n > 1)} for n, row in enumerate(ROWS)]
    keys = {"data.table": write_table(tmp_path / "t.csv", rows), "data.blank_labels": "ignore", "train.balance": 1}
    drawn = torch.cat([each for _, each in dualtrain.batches(tiny_recipe(table_shards, tmp_path, keys))])
    assert (drawn == -100).sum() == 4


def test_several_targets_are_each_learned_predicted_and_scored(table_shards, tmp_path):
    keys = {"data.label": ["sparse", "is_warm"], "task.kind": "multitarget", "data.blank_labels": "ignore"}
    run = trained(table_shards, tmp_path, keys)
    sparse = torch.where(torch.arange(96) % 2 == 1, LABELS, -100)

    def loss(logits, batch):
        first = F.cross_entropy(logits[:, :3], sparse[batch], reduction="sum") / len(batch)
        return (first + F.cross_entropy(logits[:, 3:], LABELS[batch].sign())) / 2

    assert largest_difference(read_weights(run.dir), plain_loop(vit(5), table_shards, loss)) < 1e-5
    rows = read_table(run.dir / "predictions.csv")
    assert list(rows[0])[4:] == [
        "score_sparse=red",
        "score_is_warm=0",
        "score_is_warm=1",
        "prediction_sparse",
        "prediction_is_warm",
    ]
    for column in keys["data.label"]:
        pairs = [(row[f"prediction_{column}"], str(real[column])) for row, real in zip(rows, ROWS[64:], strict=True)]
        assert run.metrics[f"accuracy/{column}"] == np.mean([said == real for said, real in pairs if real])
    assert run.metrics["accuracy"] == (run.metrics["accuracy/sparse"] + run.metrics["accuracy/is_warm"]) / 2


@pytest.mark.parametrize(
    "keys",
    [
        {"data.label": "sparse", "task.pool_by": ["patient", "label"], "train.balance": 0.5},
        {"data.label": "secret", "task.kind": "binary", "data.label_map": {"no": "healthy"}, "augment.mixup": 1},
        {"data.label": ["age", "amount"], "task.kind": "regression", "task.metrics": ["mae", "correlation"]},
    ],
    ids=["classes", "binary", "regression"],
)
def test_blank_labels_pass_through_folds_reports_and_comparisons(table_shards, tmp_path, keys):
    rows = [row | {"secret": row["secret"] * bool(n % 5)} for n, row in enumerate(ROWS)]
    keys = keys | {
        "data.blank_labels": "ignore",
        "data.table": write_table(tmp_path / "t.csv", rows),
        "train.epochs": 1,
    }
    keys |= {"data.validation": {"folds": 2, "fold": "all"}}
    runs = [dualtrain.train(tiny_recipe(table_shards, tmp_path / str(n), keys | {"run.seed": n})) for n in (0, 1)]
    result = dualtrain.evaluate([run.dir for run in runs])
    first = next(iter(runs[0].metrics))
    assert np.isfinite([*runs[0].metrics.values(), result.blend.metrics["loss"].high]).all()
    assert {each.metrics[first].value.__round__(5) for each in result.runs} == {
        round(run.metrics[first], 5) for run in runs
    }
    assert result.rows["truth"].to_pylist().count("?") == {"sparse": 48, "secret": 20}.get(str(keys["data.label"]), 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.label": "sparse"}, "blank_labels=ignore"),
        ({"data.label": "sparse", "data.label_map": {"red": None}}, "empty for 48 of 96"),
        ({"data.label_map": {"lable": {"red": "blue"}}}, "no label column. Did you mean label"),
        ({"data.label_map": {"red:blue": None}}, "needs a space"),
        ({"data.label_map": {"red": "blue", "RED": "green"}}, "two values to one cell"),
        ({"data.weight": "age"}, "data.weight: column age is empty"),
        ({"data.weight": "side"}, "not a plain number"),
        ({"task.kind": "retrieval", "data.blank_labels": "ignore"}, "every sample's identity"),
    ],
)
def test_labels_that_cannot_be_meant_are_refused(table_shards, tmp_path, keys, message):
    with pytest.raises(dualtrain.UserError, match=message):
        trained(table_shards, tmp_path, keys)
