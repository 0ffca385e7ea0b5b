import pytest

import dualtrain
from tests.support import layouts
from tests.support.results import read_summary, read_table
from tests.support.tiny import write_recipe

PLUGIN = """
import dualtrain
from torch import nn

@dualtrain.register("model")
def colour_net(num_classes, pretrained):
    return nn.Sequential(nn.AvgPool2d(16), nn.Flatten(), nn.Linear(3, num_classes))

@dualtrain.register("loss")
def brier(logits, truth):
    return (logits.softmax(1) - truth).square().sum(1)

@dualtrain.register("metric", lower_is_better=True)
def errors(truth, scores):
    return (truth.argmax(1) == scores.argmax(1)).size - (truth.argmax(1) == scores.argmax(1)).sum()

@dualtrain.register("augmentation")
def gamma(images, chances):
    return images ** (0.9 + 0.2 * chances[:, :1, None, None])
"""
NAMES = {"model.name": "colour_net", "task.loss": "brier", "task.metrics": "errors", "augment.custom": "gamma"}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["single", pytest.param("tpu.sh", marks=pytest.mark.xla)])
def test_a_recipe_names_what_a_plugin_registers_and_never_runs_it_alone(recipe, tmp_path, tiny_shards, layout):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    path = write_recipe(tmp_path / "recipe.yaml", dualtrain.load_recipe(recipe, NAMES | {"train.epochs": 10}))
    with pytest.raises(dualtrain.UserError, match="give its file with --plugin"):
        dualtrain.train(path)
    layouts.run(layout, "train", path, "--plugin", plugin, replicas=2)
    assert read_summary(tmp_path / "run")["metrics"]["errors"] <= 3
    with pytest.raises(dualtrain.UserError, match="--plugin"):
        dualtrain.predict(tmp_path / "run", tiny_shards, tmp_path / "out.csv")
    options = [
        "--input",
        tiny_shards,
        "--out",
        tmp_path / "out.csv",
        "--backend",
        "cpu" if layout == "single" else "xla",
    ]
    layouts.run(layout, "predict", tmp_path / "run", *options, "--flips", "both", "--plugin", plugin, replicas=2)
    found, expected = read_table(tmp_path / "out.csv")[64:], read_table(tmp_path / "run/predictions.csv")
    assert [row["prediction"] for row in found] == [row["prediction"] for row in expected]


@pytest.mark.parametrize(
    ("code", "key", "message"),
    [
        ("\n\n1 / 0", "task.loss", "line 3: ZeroDivisionError"),
        ("register('loss', 'bad')(lambda logits, truth: logits.mean())", "task.loss", "one loss per sample"),
        (
            "register('augmentation', 'bad')(lambda x, c: x if c[0, 0] > 0.5 else -x)",
            "augment.custom",
            "without reading",
        ),
    ],
)
def test_a_faulty_plugin_is_refused_before_step_1(recipe, tmp_path, code, key, message):
    (tmp_path / "bad.py").write_text(f"from dualtrain import register; {code}")
    with pytest.raises(dualtrain.UserError, match=message):
        dualtrain.train(recipe, {key: "bad"}, plugins=tmp_path / "bad.py")
    assert not (tmp_path / "run/metrics.jsonl").exists()
