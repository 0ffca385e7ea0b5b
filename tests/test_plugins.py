import pytest

import dualtrain
from dualtrain import plugins
from tests.support import layouts
from tests.support.results import read_summary, read_table, read_weights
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


OWN = """
import dualtrain, torch
from torch import nn

@dualtrain.register("model")
def own(num_classes, pretrained):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, num_classes))
    nn.init.constant_(model[0].weight, 0.25).requires_grad_(False)
    return model
"""


@pytest.fixture
def own(recipe, tmp_path):
    def train(code=OWN, **keys):
        (tmp_path / "own.py").write_text(code)
        keys = {key.replace("__", "."): value for key, value in keys.items()}
        return dualtrain.train(
            recipe, {"model.name": "own", "train.norm_batch": "auto"} | keys, plugins=tmp_path / "own.py"
        )

    return train


def test_what_a_plugin_froze_stays_frozen_through_all_stages(own, tmp_path):
    stages = [{"epochs": 1, "freeze": "backbone"}, {"epochs": 1}]
    weights = read_weights(own(stages=stages).dir)
    assert (weights["0.weight"] == 0.25).all()


def test_weights_that_are_frozen_only_when_pretrained_are_never_trained_unsaid(own):
    with pytest.raises(dualtrain.UserError, match=r"freezes '0\.weight' only when `pretrained` is true"):
        own(OWN.replace("requires_grad_(False)", "requires_grad_(not pretrained)"), model__pretrained=True)


def test_a_resume_notices_an_edit_and_the_run_keeps_a_copy_that_is_never_run(own, tiny_shards, tmp_path):
    run = own(run__stop_at_step=1).dir
    assert OWN in (run / "plugins.txt").read_text() and not list(run.rglob("*.py"))
    assert own(f"# A comment.\n{OWN}", run__stop_at_step=2).step == 2
    edited = OWN.replace("AdaptiveAvg", "AdaptiveMax")
    with pytest.raises(dualtrain.UserError, match=r"own\.py, which has changed.*run\.edited_plugins=accept"):
        own(edited)
    assert own(edited, run__edited_plugins="accept").status == "finished"
    (tmp_path / "own.py").write_text(OWN)
    with pytest.raises(dualtrain.UserError, match=r"The plugin own\.py differs from the copy"):
        dualtrain.predict(run, tiny_shards, tmp_path / "out.csv", plugins=tmp_path / "own.py")
    (tmp_path / "own.py").write_text(f"{edited}\nADDED_LATER = 1\n")
    assert dualtrain.predict(run, tiny_shards, plugins=tmp_path / "own.py").samples == 80


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        ("loss", "a[b > 0.5] * 1", r"own\.py, line 13, in bad .*torch\.where"),
        ("loss", "a.sum(1) if a.sum() > 0 else -a.sum(1)", r"line 13, in bad .*reads a tensor's values"),
        ("loss", "a.sum(1) * a.max().item()", r"line 13, in bad .*reads a tensor's values"),
        ("loss", "torch.from_numpy(a.detach().numpy()).sum(1)", r"line 13, in bad .*reads a tensor's values"),
        ("loss", "a.summ(1)", r"line 13, in bad \(`return a.summ\(1\)`\): AttributeError"),
        ("loss", "a.detach().sum(1)", "gives no gradient"),
        ("metric", "a[:, 99]", "line 13, in bad .*IndexError"),
        ("metric", "b.mean(0)", "must return one number"),
        ("augmentation", "a[a > 0]", r"line 13, in bad .*reads a tensor's values"),
        ("augmentation", "None", "must return a tensor"),
    ],
)
def test_an_error_in_a_plugin_names_its_line_and_the_rule_before_step_1(own, tmp_path, kind, body, message):
    key = {"loss": "task__loss", "metric": "task__metrics", "augmentation": "augment__custom"}[kind]
    with pytest.raises(dualtrain.UserError, match=message):
        own(f"{OWN}\n@dualtrain.register({kind!r})\ndef bad(a, b):\n    return {body}\n", **{key: "bad"})
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(("kind", "key", "name"), [("loss", "task__loss", "focal"), ("model", "model__name", "vgg11")])
def test_a_plugin_may_not_take_a_built_in_name(own, kind, key, name):
    with pytest.raises(dualtrain.UserError, match=f"the {kind} {name} is built in"):
        own(f"{OWN}\ndualtrain.register({kind!r}, {name!r})(lambda a, b: a.sum(1))", **{key: name})


def test_of_two_files_with_one_name_the_given_one_counts_and_both_are_refused(tmp_path):
    one, two, twice = (tmp_path / f"{name}.py" for name in ("one", "two", "twice"))
    for value, path in enumerate((one, two), 1):
        path.write_text(f"import dualtrain\ndualtrain.register('schedule', 'mine')(lambda share: {value})\n")
    twice.write_text(one.read_text() + two.read_text())
    for path, value in ((one, 1), (two, 2), (one, 1)):
        plugins.load_plugins(path)
        assert plugins.bound("schedule", "mine")(0) == value
    assert two not in plugins.loaded_plugins()
    for files, message in (([one, two], "both register the schedule mine"), ([twice], "registered twice")):
        with pytest.raises(dualtrain.UserError, match=message):
            plugins.load_plugins(files)
