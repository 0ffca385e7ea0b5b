import numpy as np
import pytest
import yaml

import dualtrain
from dualtrain.console import warn

BARE = {"data": {"path": "shards"}, "model": {"name": "resnet18"}}


def bomb(merging):
    entries = (
        (lambda n: f"{{<<: [{', '.join([f'*a{n}'] * 9)}]}}")
        if merging
        else (lambda n: f"[{', '.join([f'*a{n}'] * 9)}]")
    )
    return "{" + ", ".join(["a0: &a0 {x: 1}", *(f"a{n + 1}: &a{n + 1} {entries(n)}" for n in range(12))]) + "}"


@pytest.mark.parametrize("merging", [False, True])
def test_nested_aliases_are_refused_before_they_are_written_out(tmp_path, merging):
    (tmp_path / "r.yaml").write_text(f"data: {{path: s}}\nmodel: {{name: m, args: {bomb(merging)}}}")
    given = [(tmp_path / "r.yaml", []), (BARE, [f"model.args={bomb(merging)}"])]
    for recipe, overrides in given if merging else [*given, (BARE, {"model.args": yaml.safe_load(bomb(False))})]:
        with pytest.raises(dualtrain.UserError, match="may hold 500,000 values"):
            dualtrain.load_recipe(recipe, overrides)


KEYS = (
    "train.epochs train.batch_size train.image_size train.norm_batch train.patience train.unfreeze_epochs train.lr "
    "model.embedding model.args.depth data.validation.folds hardware.workers hardware.replicas hardware.micro_batch "
    "run.seed run.stop_at_step run.log_every run.keep_checkpoints stages.0.epochs"
)


@pytest.mark.parametrize("key", KEYS.split())
@pytest.mark.parametrize("value", ["9" * 400, "9" * 5000, 10**5000], ids=["400", "5000", "int"])
def test_a_huge_number_is_refused_in_a_short_message(key, value):
    if key == "model.args.depth" and not isinstance(value, str):
        value = "1" + "0" * 30
    with pytest.raises(dualtrain.UserError, match=key.split(".")[0]) as refusal:
        dualtrain.load_recipe(BARE | ({"stages": [{"epochs": 1}]} if "stages" in key else {}), {key: value})
    assert len(str(refusal.value)) < 600


@pytest.mark.parametrize("override", ["run.time_limit={}s", "hardware.memory={}GB"])
def test_a_huge_size_or_duration_is_refused(override):
    with pytest.raises(dualtrain.UserError, match="expected a"):
        dualtrain.load_recipe(BARE, [override.format("9" * 400)])


@pytest.mark.parametrize("options", [{"classes": 10**9}, {"samples": 10**400}])
def test_plans_options_have_limits(options):
    with pytest.raises(dualtrain.UserError, match="from 2 to 1,000,000"):
        dualtrain.plan(BARE, **options)


@pytest.mark.parametrize("cell", ["x" * 10**6, "line\n" * 10**5], ids=["one line", "many"])
def test_a_message_keeps_its_cause_and_remedy_round_a_huge_cell(cell, capsys):
    warn(text := f"The cell {cell} is wrong. Mend it.")
    for message in (str(dualtrain.UserError(text)), capsys.readouterr().err.strip()):
        assert len(message) < 8100 and "The cell " in message and message.endswith("is wrong. Mend it.")


@pytest.mark.parametrize(
    "call",
    [
        lambda array: dualtrain.predict("run", array, "out.csv"),
        lambda array: dualtrain.predict([array], "images", "out.csv"),
        lambda array: dualtrain.pack(array, "out"),
        lambda array: dualtrain.embed("run", "out.parquet", input=array),
        lambda array: dualtrain.inspect(array),
        lambda array: dualtrain.train(array),
        lambda array: dualtrain.report(array),
        lambda array: dualtrain.init(array),
    ],
)
def test_an_array_in_place_of_a_path_is_refused(call):
    with pytest.raises(dualtrain.UserError, match="not a ndarray"):
        call(np.zeros((64, 64, 3)))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("train.learning_rate", "train.lr"),
        ("train.step_size", "train.step_at"),
        ("train.lr_decay", "train.step_factor"),
        ("train.learnin_rate", "train.lr"),
        ("train.max_epochs", "train.epochs"),
        ("train.gradient_clip_val", "train.clip_grad"),
        ("train.num_workers", "hardware.workers"),
        ("train.img-size", "train.image_size"),
        ("train.per_device_train_batch_size", "hardware.micro_batch"),
        ("train.seed", "run.seed"),
        ("run.output_dir", "run.dir"),
        ("train.qwertz", None),
    ],
)
def test_other_trainers_names_lead_to_ours(typed, meant):
    with pytest.raises(dualtrain.UserError) as refusal:
        dualtrain.load_recipe(BARE, [f"{typed}=1"])
    assert str(refusal.value).endswith(f"Did you mean {meant}?" if meant else f"unknown key {typed}.")


def test_words_for_truth_among_arguments():
    args = dualtrain.load_recipe(BARE, ["model.args={a: no, b: Off, c: yes, d: None, e: none, f: [on]}"]).model.args
    assert args == {"a": False, "b": False, "c": True, "d": None, "e": "none", "f": [True]}
