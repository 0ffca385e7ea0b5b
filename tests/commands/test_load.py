import numpy as np
import pytest
import timm
import torch
from PIL import Image

import dualtrain
from dualtrain.inference.activation import ActivationMaps
from tests.support.tables import table_row
from tests.support.tiny import pack_tiny, tiny_pixels, tiny_recipe


def scores_of(result):
    table = result.to_arrow()
    return np.stack([table[name].to_numpy() for name in table.column_names[2:]], 1)


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory):
    """A run on photos that `pack` shrank and stored as JPEG."""
    folder = tmp_path_factory.mktemp("shrunk")
    pack_tiny(folder, pixels=lambda index: tiny_pixels(index, 50)[:, :37])
    shards = dualtrain.pack(folder / "labels.csv", folder / "small", size=20).path
    return dualtrain.train(tiny_recipe(shards, folder / "run")).dir


def test_paths_pillow_images_and_arrays_get_predicts_scores(shrunk):
    paths, result = (
        sorted((shrunk.parent / "images").iterdir())[:5],
        dualtrain.predict(shrunk, shrunk.parent / "images"),
    )
    model, opened = dualtrain.load(shrunk), [Image.open(path).convert("RGB") for path in paths]
    for images in (
        paths,
        opened,
        list(map(np.asarray, opened)),
        np.stack(opened),
        [path.read_bytes() for path in paths],
    ):
        assert model(images) == pytest.approx(scores_of(result)[:5], abs=1e-5)
    assert model.predict(paths) == result.to_arrow()["prediction"].to_pylist()[:5]
    assert model.classes == ["blue", "green", "red"] and model.module(torch.zeros(1, 3, 16, 16)).shape == (1, 3)


def test_an_opened_jpeg_is_its_file_until_it_is_drawn_on_and_keeps_its_orientation(shrunk, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(tiny_pixels(0, 90)[:60]).save(tmp_path / "a.jpg", exif=exif)
    model, image = dualtrain.load(shrunk), Image.open(tmp_path / "a.jpg")
    assert (model([image]) == model([tmp_path / "a.jpg"])).all()
    image.paste("red", (0, 0, 40, 60))
    image.save(tmp_path / "drawn.png", exif=exif)
    assert (model([image]) == model([tmp_path / "drawn.png"])).all()
    assert (model([image]) != model([np.asarray(image)])).any()
    assert (model([image]) != model([tmp_path / "a.jpg"])).any()


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("a.png", "Give a list"),
        (np.zeros((8, 8, 3), np.uint8), "Give a list"),
        ([np.zeros((8, 8, 3))], "float64"),
        ([np.zeros((3, 8, 8), np.uint8)], r"\[3, 8, 8\]"),
        ([torch.zeros(3, 8, 8)], "is a Tensor"),
        ([tiny_pixels(0), "missing.png"], "Can't read 'missing.png'"),
        ([], "empty"),
    ],
)
def test_what_is_no_list_of_images_is_refused(shrunk, images, message):
    with pytest.raises(dualtrain.UserError, match=message):
        dualtrain.load(shrunk)(images)


def test_views_and_extra_inputs(table_shards, tmp_path):
    keys = {"data.views": {"by": ["patient", "label"], "count": 2}, "data.inputs": "amount", "train.batch_size": 8}
    run = dualtrain.train(tiny_recipe(table_shards, tmp_path / "run", keys))
    model, bags = dualtrain.load(run.dir), [[tiny_pixels(0), tiny_pixels(3)], [tiny_pixels(1)]]
    expected = scores_of(dualtrain.predict(run.dir, table_shards))[:2]
    assert model(bags, {"amount": [table_row(0)["amount"], 150]}) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(dualtrain.UserError, match="amount"):
        model(bags)


def test_a_transformer_takes_another_size(tiny_shards, tmp_path):
    keys = {"model": {"name": "test_vit", "pretrained": False, "args": {"depth": 1}}, "train.image_size": 32}
    run = dualtrain.train(tiny_recipe(tiny_shards, tmp_path / "run", keys | {"train.epochs": 1}))
    larger = dualtrain.load(run.dir, image_size=48)
    assert larger.module.pos_embed.shape[1] == 10 and larger([tiny_pixels(0)]).sum() == pytest.approx(1)


def test_a_run_keeps_its_normalisation_when_timms_changes(tiny_shards, tmp_path, monkeypatch):
    run = dualtrain.train(tiny_recipe(tiny_shards, tmp_path / "run", {"model.name": "test_resnet", "train.epochs": 1}))
    images = sorted((tiny_shards.parent / "images").iterdir())[:4]
    before, config = dualtrain.load(run.dir)(images), timm.get_pretrained_cfg("test_resnet")
    monkeypatch.setattr(timm.models._registry._model_pretrained_cfgs["test_resnet"], "mean", (0.1, 0.2, 0.3))
    assert timm.create_model("test_resnet").pretrained_cfg["mean"] != config.mean
    assert np.array_equal(dualtrain.load(run.dir)(images), before)


def test_roi_run_shows_its_model_what_predict_does(tmp_path):
    shards = pack_tiny(tmp_path, 16, 4, pixels=lambda index: tiny_pixels(index, 150))
    small = dualtrain.pack(shards.parent / "labels.csv", tmp_path / "small", size=70, format="png").path
    run = dualtrain.train(tiny_recipe(small, tmp_path / "run", {"model.name": "test_resnet", "train.epochs": 1})).dir
    finder, predictor, seen = ActivationMaps(str(run), None), dualtrain.load(run, precision="fp32"), []
    for model in (finder._network.model, predictor.module):
        model.conv1.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    finder(0, tiny_pixels(0, 150))
    predictor([tiny_pixels(0, 150)])
    assert len(seen) == 2 and torch.allclose(*seen, atol=1e-5)
