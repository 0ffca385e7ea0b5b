import re
from pathlib import Path

import pytest

from dualtrain import UserError, load_recipe
from dualtrain.recipe.loading import dump_recipe

LEAST = "data: {path: shards}\nmodel: {name: resnet18}\n"


@pytest.fixture
def load(tmp_path):
    def load(text=LEAST, overrides=(), encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return load_recipe(tmp_path / "recipe.yaml", overrides)

    return load


def test_1e_4_is_a_number_in_files_lists_arguments_and_overrides(load):
    text = "augment: {crop_scale: [1e-4, 1]}\ntrain: {lr: 1e-4, optimizer_args: {eps: 1e-4, betas: [1e-4, 0.9]}}\n"
    keys = ["augment.crop_scale=[1e-4,1]", "train.lr=1e-4", "train.optimizer_args.eps=1e-4"]
    for recipe in (load(LEAST + text), load(LEAST, [*keys, "train.optimizer_args.betas=[1e-4, 0.9]"])):
        assert (recipe.train.lr, recipe.augment.crop_scale) == (0.0001, (0.0001, 1))
        assert recipe.train.optimizer_args == {"eps": 0.0001, "betas": [0.0001, 0.9]}


@pytest.mark.parametrize("text", ["007", "no", "1.10", "1e3", "2024-01-02", "12:30", "True"])
def test_a_cells_text_is_not_reinterpreted(load, text):
    recipe = load(LEAST.replace("shards", f"shards, validation: {{column: split, value: {text} }}"))
    assert recipe.data.validation.value == text
    assert load(dump_recipe(recipe)) == recipe


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("run.dir=runs/a #1: b=c", "runs/a #1: b=c"),
        ("run.dir=007", "007"),
        ("train.image_size=96", (96, 96)),
        ("train.image_size=[64,96]", (64, 96)),
        ("train.image_size=64x96", (64, 96)),
        ("train.freeze=100", 100),
        ("train.freeze=0.5", 0.5),
        ("train.freeze=blocks.0", ["blocks.0"]),
        ("train.freeze=[conv1,bn1]", ["conv1", "bn1"]),
        ("train.freeze=backbone", "backbone"),
        ("model.pretrained=false", False),
        ("model.args={depths: [1, 2], bias: false, act: relu}", {"depths": [1, 2], "bias": False, "act": "relu"}),
        ("data.validation=null", None),
        ("augment.flip=none", "none"),
    ],
)
def test_an_override_gets_its_type_and_survives_being_saved(load, override, expected):
    section, key = override.split("=")[0].split(".")
    recipe = load(LEAST, [override])
    assert getattr(getattr(recipe, section), key) == expected
    assert load(dump_recipe(recipe)) == recipe


def test_python_overrides_apply_last_and_leave_the_callers_mapping_alone():
    content = {"data": {"path": Path("a")}, "model": {"name": "resnet18"}, "train": {"lr": 0.5}}
    recipe = load_recipe(content, {"train.lr": 0.25, "run.dir": Path("b")})
    assert (recipe.train.lr, recipe.data.path, recipe.run.dir) == (0.25, "a", "b")
    assert content["train"] == {"lr": 0.5}


def test_another_fold_of_the_default_split_needs_no_other_key(load):
    split = load(LEAST, ["data.validation.fold=3", "data.validation.group=patient"]).data.validation
    assert (split.folds, split.fold, split.group) == (5, 3, "patient")
    assert load(LEAST, ["data.validation.column=split", "data.validation.value=val"]).data.validation.folds is None


def test_a_windows_editors_file_and_empty_sections_are_read(load):
    assert load((LEAST + "train:\n").replace("\n", "\r\n"), encoding="utf-8-sig") == load()


@pytest.mark.parametrize(
    ("size", "batch", "expected"),
    [(224, 64, 32), (512, 48, 24), (768, 32, 8), (1024, 32, 8), (2048, 12, 6), (64, 7, 7)],
)
def test_auto_norm_batch_follows_from_size_and_batch(load, size, batch, expected):
    assert load(LEAST, {"train.image_size": size, "train.batch_size": batch}).train.norm_group == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {epoch: 3}", "unknown key train.epoch. Did you mean train.epochs?"),
        ("run: {lr: 3}", "unknown key run.lr. Did you mean train.lr?"),
        ("train.lr: 3", "a file nests its keys"),
        ("train: {lr: 1, lr: 2}", "line 3: lr is set twice"),
        ("train:\n\tlr: 1", "line 4"),
        ("train: {lr: .nan}", "train.lr is '.nan'"),
        ("train:\n  lr: 0,001", "train.lr is '0,001'"),
        ("train: {epochs: 2.5}", "train.epochs is '2.5'"),
        ("train: {image_size: [1, 2, 3]}", "N or [height, width]"),
        ("train: {norm_batch: 12}", "train.norm_batch 12 does not divide train.batch_size 32"),
        ("train: {freeze: -1}", "train.freeze is '-1'"),
        ("train:\n  lr:", "train.lr is empty"),
        ("train: 3", "expected a section"),
        ("augment: {crop_scale: [1, 0.5]}", "the smaller number comes first"),
        ("hardware: {memory: 16}", "such as 4.7GB"),
        ("run: {time_limit: 8:30}", "such as 8h30m"),
        ("train: {optimizer_args: &a {again: *a}}", "line 3"),
        ("train: {epochs: !!int x}", "line 3"),
        pytest.param("train: {freeze: " + "[" * 3000 + "]" * 3000 + "}", "nested", id="deep"),
    ],
)
def test_a_mistake_in_the_file_is_named(load, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(LEAST + text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lr", "is not KEY=VALUE"),
        ("lr=1", "Did you mean train.lr?"),
        ("train.image_size=[1,", "check its brackets"),
        ("data.path.x=1", "path is a value"),
        ("model=null", "model is empty"),
    ],
)
def test_a_mistake_in_an_override_is_named(load, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(LEAST, [override])


@pytest.mark.parametrize(("text", "encoding"), [("", "utf-8"), ("image,label\na,b\n", "utf-8"), (LEAST, "utf-16")])
def test_a_file_that_is_no_recipe_is_named(load, text, encoding):
    with pytest.raises(UserError, match=r"recipe\.yaml is not"):
        load(text, encoding=encoding)


def test_nothing_in_a_recipe_is_executed(load, tmp_path):
    call = f"!!python/object/apply:os.mkdir ['{tmp_path / 'made'}']"
    for text, overrides in ((f"{LEAST}run: {{dir: {call}}}", []), (LEAST, [f"train.freeze=[{call}]"])):
        with pytest.raises(UserError):
            load(text, overrides)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("key", ["compile", "cuda_graph", "autotune", "trial"])
def test_a_way_takes_auto_true_or_false(key):
    least = {"data": {"path": "shards"}, "model": {"name": "resnet18"}}
    assert getattr(load_recipe(least, [f"hardware.{key}=true"]).hardware, key) is True
    with pytest.raises(UserError, match=rf": hardware.{key} is 'max': expected auto, true or false.$"):
        load_recipe(least, [f"hardware.{key}=max"])
