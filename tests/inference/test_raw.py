"""Runs on regions, patches and views, and `predict` on their raw files."""

import shutil

import numpy as np
import pytest
from PIL import Image

import dualtrain
from dualtrain import Roi, UserError
from dualtrain.inference.activation import ActivationMaps
from dualtrain.training.job import Job
from tests.support import layouts
from tests.support.results import largest_difference, read_table, read_weights
from tests.support.scans import save_set, spotted
from tests.support.tiny import tiny_recipe, write_recipe

COUNT = 48


def centre(index):
    return tuple(np.random.default_rng(index).integers(12, (84, 116)).tolist())


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Every other image has a spot. Pairs and triples of images share a patient and a label."""
    folder = tmp_path_factory.mktemp("spots")
    spots = [[centre(index)] * (index % 2) for index in range(COUNT)]
    columns = {
        "label": [index % 2 for index in range(COUNT)],
        "patient": [f"{index // 5}-{index % 2}" for index in range(COUNT)],
        "split": ["val" if index >= 40 else "train" for index in range(COUNT)],
    }
    for name, axis, offset in (("x0", 1, -20), ("y0", 0, -6), ("x1", 1, 20), ("y1", 0, 6)):
        columns[name] = [spot[0][axis] + offset if spot else "" for spot in spots]
    table = save_set(folder, [spotted(index, spot) for index, spot in enumerate(spots)], **columns)
    (folder / "masks").mkdir()
    for index, spot in enumerate(spots):
        Image.fromarray(spotted(index, spot) // 255).save(folder / "masks" / f"{index}.png")
    return table


@pytest.fixture(scope="module")
def finder(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finder")
    shards = dualtrain.pack(table, folder / "shards", size=64).path
    model = {"model.name": "resnet18", "model.args": {"layers": [1, 1, 0, 0], "channels": [16] * 4}}
    train = {"train.image_size": 64, "train.batch_size": 8, "train.norm_batch": 8, "train.epochs": 8}
    return dualtrain.train(tiny_recipe(shards, folder / "run", model | train)).dir


def scores(path):
    return {row["id"]: float(row["score_1"]) for row in read_table(path)}


def trained(table, folder, roi, size=None, **overrides):
    shards = dualtrain.pack(table, folder / "shards", size=size, roi=roi).path
    return dualtrain.train(tiny_recipe(shards, folder / "run", {"train.batch_size": 8} | overrides)).dir


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["foreground", "boxes", "masks", "run", "patches", "views", "views of patches"])
def test_raw_files_get_the_scores_of_validation_and_of_shards(table, finder, tmp_path, kind):
    tiles, masks = Roi(boxes="x0,y0,x1,y1", patches=3, patch_size=16), table.with_name("masks")
    roi, size = {
        "foreground": (Roi(foreground=True, mirror="left"), 40),
        "boxes": (Roi(boxes="x0,y0,x1,y1"), None),
        "masks": (Roi(masks=masks), 100),
        "run": (Roi(run=finder), 24),
        "views": (None, 24),
    }.get(kind, (tiles, None))
    views = {"data.views": {"by": "patient", "count": 3}} if "views" in kind else {}
    run = trained(table, tmp_path, roi, size, **views, **{"model.view_pool": "attention"})
    raw = dualtrain.predict(run, table, tmp_path / "raw.csv", roi_masks=masks if kind == "masks" else None)
    own, again = scores(run / "predictions.csv"), scores(raw.path)
    assert len(again) == (20 if views else COUNT)
    assert len(set(own.values())) == len(own)
    assert {name: again[name] for name in own} == pytest.approx(own, abs=1e-5)
    assert scores(dualtrain.predict(run, tmp_path / "shards", tmp_path / "p.csv").path) == pytest.approx(
        again, abs=1e-5
    )


def test_an_unreadable_file_gets_a_fallback_row_among_patches(table, tmp_path):
    run = trained(table, tmp_path, Roi(foreground=True, patches=2, patch_size=16))
    images = shutil.copytree(table.with_name("images"), tmp_path / "new")
    (images / "3.png").write_bytes((images / "3.png").read_bytes()[:500])
    (images / "4.png").write_text("not an image")
    result = dualtrain.predict(run, images, tmp_path / "out.csv", fill_unreadable=True)
    assert (result.samples, result.unreadable) == (COUNT, ["3.png", "4.png"])
    assert scores(result.path)["3.png"] == 0.5


def test_a_runs_activation_map_finds_the_spot_in_new_images(finder):
    maps = ActivationMaps(str(finder), None)
    for seed in range(100, 110):
        row, column = centre(seed)
        pixels = spotted(seed, [(row, column)]).repeat(4, axis=0).repeat(4, axis=1)
        box = maps(0, pixels).box
        assert box.top < 4 * row < box.bottom
        assert box.left < 4 * column < box.right
        assert box.cut(pixels).size < pixels.size / 4


@pytest.mark.parametrize("model", ["test_vit", "test_convnext", "test_efficientnet", "test_mambaout"])
def test_other_families_have_an_activation_map(table, tmp_path, model):
    overrides = {"model.name": model, "train.image_size": 64, "train.epochs": 1, "train.batch_size": 40}
    run = trained(table, tmp_path, None, 64, **overrides, **{"train.lr": 1e-3})
    assert ActivationMaps(str(run), None)(0, spotted(0, [(20, 20)])).interest.std() > 0


def test_a_run_on_regions_is_not_validated_on_what_their_finder_was_trained_on(table, finder, tmp_path):
    shards = dualtrain.pack(table, tmp_path / "seen", roi=Roi(run=finder)).path
    recipe = tiny_recipe(shards, tmp_path / "run", {"train.batch_size": 8})
    assert len(Job.of_data(recipe).labels.validation) == 8
    with pytest.raises(dualtrain.UserError, match=f"{finder} was trained on"):
        dualtrain.train(recipe, {"data.validation": {"folds": 2, "fold": 1}})


def test_predict_says_what_the_runs_packing_needs(table, finder, tmp_path):
    moving = shutil.copytree(finder, tmp_path / "finder")
    by_run = trained(table, tmp_path / "a", Roi(run=moving))
    by_boxes = trained(table, tmp_path / "b", Roi(boxes="x0,y0,x1,y1"))
    by_masks = trained(table, tmp_path / "c", Roi(masks=table.with_name("masks")))
    by_views = trained(table, tmp_path / "d", None, **{"data.views": {"by": "patient", "count": 2}})
    shutil.rmtree(moving)
    images, out = table.with_name("images"), tmp_path / "out.csv"
    for run, source, options, message in [
        (by_run, images, {}, "--roi-run"),
        (by_run, images, {"roi_run": by_boxes}, "not the run that chose"),
        (by_boxes, images, {}, "give a table"),
        (by_masks, images, {}, "give --roi-masks"),
        (by_views, images, {}, "groups images by patient"),
        (by_boxes, tmp_path / "d/shards", {}, "other regions"),
    ]:
        with pytest.raises(UserError, match=message):
            dualtrain.predict(run, source, out, **options)
    assert dualtrain.predict(by_run, images, out, roi_run=finder).samples == COUNT


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ranks", pytest.param("xla", marks=pytest.mark.xla)])
def test_pooled_patches_train_alike_on_replicas(table, tmp_path, layout):
    settings = {"task.kind": "binary", "model.view_pool": "attention", "augment.flip": "both", "train.epochs": 1}
    alone = trained(table, tmp_path, Roi(boxes="x0,y0,x1,y1", patches=3, patch_size=16), **settings)
    recipe = tiny_recipe(tmp_path / "shards", tmp_path / "shared", settings | {"train.batch_size": 8})
    layouts.run(layout, "train", write_recipe(tmp_path / "recipe.yaml", recipe), replicas=2)
    assert largest_difference(read_weights(tmp_path / "shared"), read_weights(alone)) < 1e-4
