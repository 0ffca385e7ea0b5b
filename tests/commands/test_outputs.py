"""No command loses a byte of a user's: not of a file in its way, not of an edited output, and not of its input."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

import dualtrain
from dualtrain.system.outputs import RECORD
from tests.support.tiny import tiny_recipe

MINE = b"\nThe user's own work.\n"
SMALL = {"model": {"name": "test_resnet", "pretrained": False}, "train.epochs": 1, "train.batch_size": 8}
CPU = {"backend": "cpu"}


@pytest.fixture(scope="module")
def given(tiny_shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    recipe = tiny_recipe(tiny_shards, folder / "run", SMALL | {"run.trackers": []})
    run = dualtrain.train(recipe).dir
    (folder / "new").mkdir()
    for name in ("0064.png", "0065.png"):
        shutil.copy(tiny_shards.parent / "images" / name, folder / "new")
    features = dualtrain.embed(recipe, folder / "features.parquet", **CPU).path
    return {"recipe": recipe, "run": run, "new": folder / "new", "features": features, "shards": tiny_shards}


COMMANDS = {
    "predict": lambda run, new, **_: dualtrain.predict(run, new, "out.csv", **CPU),
    "evaluate": lambda run, **_: dualtrain.evaluate(run, out="out.csv", save="blend.json"),
    "embed": lambda run, new, **_: dualtrain.embed(run, "out.parquet", input=new, **CPU),
    "probe": lambda recipe, features, **_: dualtrain.probe(
        recipe, features, "out.csv", model="linear", test=features, test_out="test.csv"
    ),
    "explain": lambda run, new, **_: dualtrain.explain(run, new, "maps", device="cpu"),
    "export": lambda run, **_: dualtrain.export(run, "model"),
    "report": lambda run, **_: dualtrain.report(run, "out.html"),
    "inspect": lambda shards, **_: dualtrain.inspect(shards, sheet="sheet.jpg", quick=True),
    "find-lr": lambda recipe, **_: dualtrain.find_lr(recipe, out="plot.png", steps=10, high=0.01),
    "init": lambda shards, **_: dualtrain.init(shards, "recipe.yaml"),
    "pack": lambda new, **_: dualtrain.pack(new, "shards", workers=1),
    "train": lambda recipe, **_: dualtrain.train(recipe, {"run.dir": "run", "run.stop_at_step": 1}),
    "sweep": lambda recipe, **_: dualtrain.sweep(recipe, {}, {"run.dir": "sweep"}, seeds=1),
    "demo": lambda **_: dualtrain.demo("demo"),
}
WRITTEN_ONCE = ("init", "pack")


def files():
    return [path for path in Path().rglob("*") if path.is_file()]


def outputs():
    return [path for path in files() if not path.name.startswith(".")]


def assert_nothing_is_lost(command, mine):
    """The command may refuse, leave a file, or move it aside."""
    with suppress(dualtrain.UserError):
        command()
    kept = {path.read_bytes() for path in files()}
    assert [path for path, content in mine.items() if content not in kept] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_a_users_file_at_each_output_is_kept(name, given, tmp_path, monkeypatch):
    monkeypatch.setattr("dualtrain.commands.demo._SIDE", 32)
    monkeypatch.chdir(tmp_path)

    def command():
        COMMANDS[name](**given)

    command()
    if name not in WRITTEN_ONCE:
        command()  # What it wrote itself is no obstacle, and leaves nothing behind.
        assert not [path for path in files() if ".kept" in path.name]
    # Deeper down lie runs, whose files the next test tries.
    own = [path for path in outputs() if len(path.parts) <= 2]
    shutil.copytree(tmp_path, before := Path(tempfile.mkdtemp(dir=tmp_path.parent)) / "before")
    for number, path in enumerate(own):
        for edits in (True, False):
            monkeypatch.chdir(shutil.copytree(before, before.with_name(f"{number}-{edits}")))
            content = path.read_bytes() * edits + MINE + bytes(number)
            for other in [] if edits else files():
                other.unlink()
            path.write_bytes(content)
            assert_nothing_is_lost(command, {path: content})


@pytest.mark.parametrize("recorded", [True, False], ids=["with its record", "copied without hidden files"])
def test_a_resume_keeps_all_that_the_user_edited_or_put_into_the_run(recipe, tmp_path, monkeypatch, recorded):
    monkeypatch.chdir(tmp_path)
    keys = {"run.report": True, "run.keep_checkpoints": 1}
    run = dualtrain.train(recipe, keys | {"run.stop_at_step": 2}).dir
    edited = ["recipe.yaml", "report.html", "metrics.jsonl", *["plan.json", "summary.json"] * recorded]
    added = ["predictions.csv", ".notes.partial", ".tmp123456"]
    added += ["model.safetensors", "tensorboard/events.out.tfevents.1", "checkpoints/step-1.safetensors"] * recorded
    mine = {run / name: (run / name).read_bytes() + MINE for name in edited}
    mine |= {run / name: name.encode() + MINE for name in added}
    for path, content in mine.items():
        path.write_bytes(content)
    if not recorded:
        (run / RECORD).unlink()
    assert_nothing_is_lost(lambda: dualtrain.train(recipe, keys), mine)
    assert dualtrain.train(recipe, keys).status == "finished"
    assert (run / "recipe.yaml").read_bytes().endswith(MINE)
    assert not (run / "checkpoints/step-00000002.safetensors").exists()


def test_a_users_own_folds_json_is_not_taken_for_a_runs(tiny_shards, tmp_path):
    (tmp_path / "folds.json").write_text(mine := '{"0": ["a.png"]}')
    dualtrain.train(tiny_recipe(tiny_shards, tmp_path, {"data.validation": {"folds": 2, "fold": "all"}}))
    assert (tmp_path / "folds.kept.json").read_text() == mine


def test_no_command_replaces_its_own_input_or_another_kind_of_output(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, recipe, shards = given["run"], given["recipe"], given["shards"]
    images = shards.parent / "images"
    dualtrain.predict(run, shards, "predicted.csv", **CPU)
    dualtrain.evaluate(run, out="worst.csv")
    dualtrain.embed(run, "features.parquet", **CPU)
    picture = dualtrain.explain(run, given["new"], "maps", limit=1, device="cpu").maps[0].path
    Path("link.csv").symlink_to("predicted.csv")
    before = {path: path.read_bytes() for path in [*files(), run / "predictions.csv", run / "model.safetensors"]}
    for command in (
        lambda: dualtrain.predict(run, "predicted.csv", "predicted.csv", images=images, **CPU),
        lambda: dualtrain.predict(run, "predicted.csv", "link.csv", images=images, **CPU),
        lambda: dualtrain.predict(run, shards, "predicted.csv", like="predicted.csv", **CPU),
        lambda: dualtrain.predict(run, shards, "predicted.csv", table="predicted.csv", **CPU),
        lambda: dualtrain.evaluate(run, "worst.csv", images=images, label="truth", out="worst.csv", **CPU),
        lambda: dualtrain.embed(run, "features.parquet", input="features.parquet", images=images, **CPU),
        lambda: dualtrain.probe(recipe, "features.parquet", "features.parquet"),
        lambda: dualtrain.probe(recipe, "features.parquet", "predicted.csv", {"data.table": "predicted.csv"}),
        lambda: dualtrain.explain(run, picture, "maps", device="cpu"),
        lambda: dualtrain.evaluate(run, out=run / "predictions.csv"),
        lambda: dualtrain.export(run, run),
        lambda: dualtrain.report(run, "worst.csv"),
    ):
        with pytest.raises(dualtrain.UserError, match="another"):
            command()
    assert {path: path.read_bytes() for path in before} == before


def test_an_output_that_cannot_be_written_is_refused_before_the_work(given, monkeypatch):
    monkeypatch.setattr("dualtrain.inference.job.InferenceJob.outputs", None)
    with pytest.raises(dualtrain.UserError, match=r"Can't write --out /proc/out\.csv"):
        dualtrain.predict(given["run"], given["new"], "/proc/out.csv", **CPU)


def test_a_model_card_shows_a_columns_name_as_text(table_shards, tmp_path):
    rows = [f"{index:04d}.png,{'xy'[index % 2]}" for index in range(96)]
    (table := tmp_path / "table.csv").write_text("\n".join(["image,<b>size|[cm](x)", *rows]))
    keys = SMALL | {"data.table": table, "data.label": ["label", "<b>size|[cm](x)"], "task.kind": "multitarget"}
    run = dualtrain.train(tiny_recipe(table_shards, tmp_path / "run", keys)).dir
    card = (dualtrain.export(run, tmp_path / "model").path / "README.md").read_text()
    assert r"| accuracy/&lt;b&gt;size\|\[cm\](x) |" in card
