import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import ExifTags, Image

import dualtrain
from dualtrain.cli.main import app
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.weights import save_weights
from tests.support.layouts import run
from tests.support.reference import read_image
from tests.support.results import read_table, read_weights
from tests.support.tiny import CLASSES, pack_tiny, tiny_pixels, tiny_recipe


def scores(path):
    return {row["id"]: [float(row[f"score_{label}"]) for label in CLASSES] for row in read_table(path)}


@pytest.fixture(scope="module")
def trained(tiny_shards, tmp_path_factory):
    return dualtrain.train(tiny_recipe(tiny_shards, tmp_path_factory.mktemp("run"))).dir


@pytest.fixture(scope="module")
def expected(trained, tiny_shards):
    """Every image's scores, from timm and the saved weights alone."""
    model = timm.create_model("tiny_norm_net", checkpoint_path=trained / "model.safetensors").eval()
    paths = sorted((tiny_shards.parent / "images").iterdir())
    with torch.no_grad():
        rows = model(torch.stack([read_image(path) for path in paths]).float() * 2 - 1).softmax(1)
    return {path.name: pytest.approx(row, abs=1e-5) for path, row in zip(paths, rows.tolist(), strict=True)}


@pytest.mark.parametrize(("source", "micro_batch"), [("shards", None), ("images", 7), ("images", 200)])
def test_shards_and_folders_get_the_scores_that_timm_gives(
    trained, tiny_shards, expected, tmp_path, source, micro_batch
):
    result = dualtrain.predict(trained, tiny_shards.parent / source, tmp_path / "new/out.csv", micro_batch=micro_batch)
    assert (scores(result.path), result.samples) == (expected, 80)
    for row in read_table(result.path):
        assert row["prediction"] == max(CLASSES, key=lambda label: float(row[f"score_{label}"]))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ranks", pytest.param("xla", marks=pytest.mark.xla)])
def test_replicas_predict_each_image_once(trained, tiny_shards, expected, tmp_path, layout):
    options = ["--micro-batch", 3, "--backend", "xla" if layout == "xla" else "cpu", "--out", tmp_path / "out.csv"]
    output = run(layout, "predict", trained, "--input", tiny_shards.parent / "images", *options)
    assert (scores(tmp_path / "out.csv"), len(read_table(tmp_path / "out.csv"))) == (expected, 80)
    assert output.stdout.count("Wrote 80 rows") == 1
    assert ("8 x xla" if layout == "xla" else "2 x cpu") in output.stderr


def test_one_image_is_an_input(trained, tiny_shards, expected, tmp_path):
    result = dualtrain.predict(trained, tiny_shards.parent / "images/0007.png", tmp_path / "out.csv")
    assert scores(result.path) == {"0007.png": expected["0007.png"]}


@pytest.mark.parametrize("fit", ["pad", "stretch", "crop"])
def test_originals_are_packed_and_framed_as_in_validation(tmp_path, fit):
    pack_tiny(tmp_path, 16, 8, pixels=lambda index: tiny_pixels(index, 90)[: 30 + 2 * index, : 90 - 2 * index])
    shards = dualtrain.pack(tmp_path / "labels.csv", tmp_path / "small", size=24).path
    folder = dualtrain.train(tiny_recipe(shards, tmp_path / "run", {"data.fit": fit, "augment.flip": "both"})).dir
    shutil.rmtree(shards)
    again = scores(dualtrain.predict(folder, tmp_path / "images", tmp_path / "out.csv").path)
    for name, row in scores(folder / "predictions.csv").items():
        assert again[name] == pytest.approx(row, abs=1e-5)


def test_shards_that_were_shrunk_below_the_models_input_are_refused(tmp_path):
    pack_tiny(tmp_path, 16, 8, pixels=lambda index: tiny_pixels(index, 40)[:30])
    shards = {
        size: dualtrain.pack(tmp_path / "labels.csv", tmp_path / str(size), size=size).path for size in (8, 16, 24, 64)
    }
    run = dualtrain.train(tiny_recipe(shards[24], tmp_path / "run", {"train.epochs": 1})).dir
    assert [dualtrain.predict(run, shards[size]).samples for size in (16, 64)] == [24, 24]
    with pytest.raises(dualtrain.UserError, match=r"shrunk to 8x8 px.* --size 24x24"):
        dualtrain.predict(run, shards[8])


def test_all_8_exif_orientations_score_as_the_upright_image(tmp_path):
    upright = tiny_pixels(0)
    turned = upright.transpose(1, 0, 2)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1], turned]
    stored += [np.rot90(upright), turned[::-1, ::-1], np.rot90(upright, -1)]
    pack_tiny(tmp_path / "data", 16, 1)
    # Packed as PNG, so that turning an image costs it nothing.
    shards = dualtrain.pack(tmp_path / "data/labels.csv", tmp_path / "shards", format="png").path
    folder = dualtrain.train(tiny_recipe(shards, tmp_path / "run")).dir
    (tmp_path / "new").mkdir()
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.fromarray(pixels).save(tmp_path / f"new/{orientation}.png", exif=exif)
    Image.fromarray(stored[5]).save(tmp_path / "new/untagged.png")
    *tagged, untagged = scores(dualtrain.predict(folder, tmp_path / "new", tmp_path / "out.csv").path).values()
    assert tagged == [pytest.approx(tagged[0], abs=1e-6)] * 8
    assert untagged != pytest.approx(tagged[0], abs=1e-4)


def test_any_id_survives_training_and_prediction(tmp_path):
    ids = ["007", "7", "a.b.c", "two words", "deep/er/x", "фото_猫", 'say "a,b"', "NA", "1e3", "-7"]
    pack_tiny(tmp_path, 16, 0)
    with (tmp_path / "labels.csv").open("a", encoding="utf-8") as table:
        for index, name in enumerate(ids):
            (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(tiny_pixels(100 + index)).save(tmp_path / "images" / f"{name}.png")
            table.write('"{}",red,val\n'.format(name.replace('"', '""')))
    shards = dualtrain.pack(tmp_path / "labels.csv", tmp_path / "all").path
    folder = dualtrain.train(tiny_recipe(shards, tmp_path / "run")).dir
    assert list(scores(folder / "predictions.csv")) == ids
    assert list(scores(dualtrain.predict(folder, shards, tmp_path / "out.csv").path))[16:] == ids


@pytest.fixture
def partly_broken(tiny_shards, tmp_path):
    (folder := tmp_path / "new").mkdir()
    shutil.copy(tiny_shards.parent / "images/0000.png", folder)
    (folder / "broken.jpg").write_text("not an image")
    (folder.parent / "new.csv").write_text("image,label,pair\n0000.png,blue,a\nbroken.jpg,red,a\n")
    return folder


@pytest.mark.parametrize("command", ["predict", "embed", "explain"])
def test_a_command_writes_the_rest_and_then_fails_for_an_unreadable_image(trained, partly_broken, tmp_path, command):
    with pytest.raises(dualtrain.RunError, match=r"1 sample.s. are unreadable: 'broken\.jpg'"):
        app([command, str(trained), "--input", str(partly_broken), "--out", str(tmp_path / "o")], standalone_mode=False)
    assert (tmp_path / "o").exists()


def test_an_unreadable_image_gets_no_class_in_any_table(trained, partly_broken, tmp_path):
    result = dualtrain.predict(trained, partly_broken, tmp_path / "out.csv")
    assert result.path.read_text().splitlines()[2] == "broken.jpg,,,,"
    assert set(result.to_arrow().to_pylist()[1].values()) == {"broken.jpg", None}
    (like := tmp_path / "like.csv").write_text("id,red\nbroken,0\n0000,0\n")
    assert dualtrain.predict(trained, partly_broken, like=like).to_arrow()["red"].is_null().to_pylist() == [True, False]
    pooled = dualtrain.predict(trained, tmp_path / "new.csv", images=partly_broken, pool_by="pair")
    assert pooled.to_arrow()["prediction"].to_pylist() == [None]
    features = dualtrain.embed(trained, tmp_path / "features.parquet", input=partly_broken)
    assert np.isnan(features.values).all(1).tolist() == [False, True]


def test_the_filler_is_the_class_shares(trained, partly_broken, expected, tmp_path, capsys):
    out = tmp_path / "out.csv"
    options = ["--input", str(partly_broken), "--out", str(out), "--fill-unreadable"]
    app(["predict", str(trained), *options], standalone_mode=False)
    assert scores(out) == {"0000.png": expected["0000.png"], "broken.jpg": [22 / 64, 21 / 64, 21 / 64]}
    assert "broken.jpg is unreadable" in capsys.readouterr().err
    with pytest.raises(dualtrain.UserError, match="None of the 1 images is readable"):
        dualtrain.predict(trained, partly_broken / "broken.jpg", tmp_path / "none.csv")


def test_scores_that_overflow_are_not_written(trained, tiny_shards, tmp_path):
    folder, weights = shutil.copytree(trained, tmp_path / "run"), read_weights(trained)
    (folder / "summary.json").unlink()
    save_weights(RunFolder(folder), weights | {"head.weight": weights["head.weight"] * 1e7}, 8)
    with pytest.raises(dualtrain.RunError, match="not finite in fp16"):
        dualtrain.predict(folder, tiny_shards, tmp_path / "out.csv", precision="fp16")
    assert not (tmp_path / "out.csv").exists()
    assert dualtrain.predict(folder, tiny_shards, tmp_path / "out.csv", precision="fp32").samples == 80


def test_only_earlier_output_of_predict_is_replaced(trained, tiny_shards, tmp_path):
    own = [trained / name for name in ("predictions.csv", "recipe.yaml", "model.safetensors")]
    for path in (*own, tiny_shards.parent / "labels.csv", tiny_shards / "manifest.json"):
        before = path.read_bytes()
        with pytest.raises(dualtrain.UserError, match="choose another name"):
            dualtrain.predict(trained, tiny_shards, path)
        assert path.read_bytes() == before
    dualtrain.predict(trained, tiny_shards, tmp_path / "out.csv")
    assert (
        len(read_table(dualtrain.predict(trained, tiny_shards.parent / "images/0001.png", tmp_path / "out.csv").path))
        == 1
    )


def test_a_run_folder_cannot_make_timm_open_a_pickle(trained, tiny_shards, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    torch.save(read_weights(trained), tmp_path / "weights.pth")
    record = json.loads((folder / "run.json").read_text())
    record["recipe"]["model"]["args"] = {"checkpoint_path": str(tmp_path / "weights.pth")}
    (folder / "run.json").write_text(json.dumps(record))
    with pytest.raises(dualtrain.UserError, match="can't set checkpoint_path"):
        dualtrain.predict(folder, tiny_shards, tmp_path / "out.csv")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "Run train again"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"\0" * 99), "is damaged"),
        (lambda folder: (folder / "run.json").write_text("{"), r"run\.json"),
        (shutil.rmtree, "not a dualtrain run folder"),
    ],
)
def test_an_unfinished_or_damaged_run_is_refused(trained, tiny_shards, tmp_path, damage, message):
    damage(shutil.copytree(trained, tmp_path / "run"))
    with pytest.raises(dualtrain.UserError, match=message):
        dualtrain.predict(tmp_path / "run", tiny_shards, tmp_path / "out.csv")
