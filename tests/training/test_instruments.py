"""Channels, bags and slides, from `pack` to `export`."""

from contextlib import closing

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import dualtrain
from dualtrain.data.dataset import Dataset
from dualtrain.loading import bags
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.loader import Loader
from dualtrain.loading.requests import scoring_requests
from dualtrain.loading.sampler import Share
from dualtrain.models.heads import task_head
from tests.support.instruments import (
    HIDDEN,
    TILE,
    band_5_of_6,
    marked_tile,
    one_tile_of_50,
    stack_of_slices,
    write_labelled_stacks,
    write_set,
)
from tests.support.results import read_summary, read_table, read_weights
from tests.support.scenarios import observations, train_all
from tests.support.tables import write_table
from tests.support.tiny import tiny_recipe

BINARY = {"task.kind": "binary", "train.epochs": 5, "train.norm_batch": 8}
BAG = {"data.views": {"count": 4, "pick": "random"}, "train.batch_size": 8, "train.epochs": 1}


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    tables = {name: write_set(tmp_path_factory.mktemp(name), write) for name, write in HIDDEN.items()}
    shards = {
        name: dualtrain.pack(table, table.parent / "shards", channels="all").path for name, table in tables.items()
    }
    table = write_set(tmp_path_factory.mktemp("stacks"), stack_of_slices, 48)
    return shards | {"stacks": dualtrain.pack(table, table.parent / "shards", frames=True).path}


def scores_of(path):
    return np.array([[float(row[f"score_{name}"]) for name in "01"] for row in read_table(path)])


def on_raw_files(run, shards, **options):
    """The scores of the validation samples."""
    dualtrain.predict(run, shards.parent / "labels.csv", run / "raw.csv", **options)
    return scores_of(run / "raw.csv")[-len(scores_of(run / "predictions.csv")) :]


@pytest.mark.parametrize("name", HIDDEN)
def test_a_class_that_a_photograph_would_lose_is_learned_and_predicted_from_raw_files(sets, tmp_path, name):
    run = dualtrain.train(tiny_recipe(sets[name], tmp_path, BINARY | {"augment.rotate": 10}))
    assert run.metrics["accuracy"] >= 0.95
    assert on_raw_files(run.dir, sets[name]) == pytest.approx(scores_of(run.dir / "predictions.csv"), abs=1e-5)


@pytest.fixture(scope="module")
def trained_alone(sets, tmp_path_factory):
    """Recipes by name, each trained in one process."""
    folder = tmp_path_factory.mktemp("alone")
    keys = dict.fromkeys(HIDDEN, BINARY) | {
        "stacks": BINARY | BAG | {"model.view_pool": "attention", "train.norm_batch": 4, "train.epochs": 3}
    }
    keys |= {pool: keys["stacks"] | {"model.view_pool": pool, "train.epochs": 2} for pool in ("gru", "transformer")}
    keys["transformer"] |= {"data.image_label": "bright", "task.image_kind": "binary", "train.lr": 0.02}
    sets = sets | {"gru": sets["stacks"]}
    sets["transformer"] = dualtrain.pack(write_labelled_stacks(folder / "raw"), folder / "shards", frames=True).path
    recipes = {name: tiny_recipe(sets[name], folder / name, own) for name, own in keys.items()}
    return recipes, {name: dualtrain.train(recipe).dir for name, recipe in recipes.items()}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ranks", pytest.param("xla", marks=pytest.mark.xla)])
def test_replicas_learn_and_score_the_same(trained_alone, tmp_path, layout):
    recipes, runs = trained_alone
    train_all(layout, tmp_path, recipes, replicas=2)
    for name, alone in runs.items():
        torch.testing.assert_close(read_weights(tmp_path / name), read_weights(alone), rtol=1e-3, atol=1e-3)
        assert scores_of(tmp_path / name / "predictions.csv") == pytest.approx(
            scores_of(alone / "predictions.csv"), abs=1e-3
        )
        assert name not in HIDDEN or read_summary(tmp_path / name)["metrics"]["accuracy"] >= 0.95
    ours, theirs = (
        scores_of(each / "predictions.images.csv") for each in (tmp_path / "transformer", runs["transformer"])
    )
    assert ours == pytest.approx(theirs, abs=1e-3)
    for name in runs.keys() - HIDDEN.keys() if layout == "xla" else ():
        seen = observations(tmp_path, name)[0]
        assert seen["after"]["fallbacks"] == []
        assert seen["steps"][-1]["traces"] < len(seen["steps"])  # The passes are replayed.
        assert seen["steps"][-1]["compilations"] == seen["steps"][5]["compilations"]


def test_the_model_gets_each_channel_standardised_and_a_sheet_shows_them(sets, tmp_path):
    recipe = tiny_recipe(sets["band_5_of_6"], tmp_path, {"train.image_size": [20, 16], "data.validation": None})
    images = torch.cat([each for each, _ in dualtrain.batches(recipe)])
    assert images.shape[1] == 6 and images.mean((0, 2, 3)).abs().max() < 1e-3 > (images.std((0, 2, 3)) - 1).abs().max()
    dualtrain.inspect(recipe, sheet=tmp_path / "sheet.png")
    assert 100 < np.asarray(Image.open(tmp_path / "sheet.png"))[18:34, :16].mean() < 230
    with pytest.raises(dualtrain.UserError, match="these channels are not colours"):
        dualtrain.train(recipe, {"augment.hue": 0.1})


@pytest.mark.slow
def test_floats_reach_load_explain_and_the_exports_by_the_stored_range(tmp_path):
    def floats(folder, index, random):
        np.save(folder / f"{index}.npy", random.normal(index % 2, 1, (60, 70, 5)).astype(np.float32))

    table = write_set(tmp_path, floats, 24)
    shards = dualtrain.pack(table, tmp_path / "shards", size=40).path
    run = dualtrain.train(tiny_recipe(shards, tmp_path / "run", {"model.name": "test_resnet", "run.report": True})).dir
    array, scores = np.load(tmp_path / "images/23.npy"), scores_of(run / "predictions.csv")[-1]
    assert dualtrain.load(run)([array, np.moveaxis(array, 2, 0), tmp_path / "images/23.npy"]) == pytest.approx(
        np.tile(scores, (3, 1)), abs=1e-5
    )
    assert Image.open(dualtrain.explain(run, tmp_path / "images/23.npy", tmp_path / "maps").maps[0].path).size == (
        70,
        60,
    )
    exported = dualtrain.export(run, tmp_path / "model.pt2")
    assert exported.inputs == {"images": "uint16 [N, H, W, 5]"} and "--range=" in exported.steps[0]
    dualtrain.export(run, tmp_path / "folder")
    assert timm.create_model(f"local-dir:{tmp_path}/folder", pretrained=True)(torch.zeros(2, 5, 16, 16)).shape == (2, 1)
    np.save(tmp_path / "images/0.npy", 9 * array)
    with pytest.raises(dualtrain.UserError, match=r"was packed with --channels=all --range=.*pack them so"):
        dualtrain.predict(run, dualtrain.pack(table, tmp_path / "other", size=40).path)


def test_weights_for_three_channels_start_a_model_of_six(sets, tmp_path):
    torch.save((source := timm.create_model("test_resnet")).state_dict(), tmp_path / "a.pt")
    keys = {
        "model.name": "test_resnet",
        "model.init_from": tmp_path / "a.pt",
        "train.freeze": "backbone",
        "train.epochs": 1,
    }
    stem = read_weights(dualtrain.train(tiny_recipe(sets[band_5_of_6.__name__], tmp_path / "run", keys)).dir)[
        "conv1.0.weight"
    ]
    assert torch.equal(stem, source.conv1[0].weight.repeat(1, 2, 1, 1) / 2)


def test_a_pick_is_in_order_fair_and_a_function_of_seed_step_and_position():
    lengths = np.array([10, 2, 10])
    assert bags.picked(lengths, 4, "even", None).tolist()[:2] == [[1, 3, 6, 8], [0, 1, -1, -1]]
    drawn = np.array([bags.picked(lengths, 4, "random", (0, step, np.arange(3))) for step in range(500)])
    assert (np.diff(drawn[:, 0]) > 0).all() and np.ptp(np.bincount(drawn[:, 0].ravel())) < 60
    assert (bags.picked(lengths[2:], 4, "random", (0, 7, np.array([2])))[0] == drawn[7, 2]).all()
    assert (drawn[:, 0] != drawn[:, 2]).any(1).mean() > 0.9


@pytest.mark.parametrize("pool", ["mean", "max", "attention", "gated_attention", "gru", "transformer"])
def test_a_bag_scored_in_parts_equals_all_of_it_at_once(sets, tmp_path, pool):
    run = dualtrain.train(
        tiny_recipe(sets["stacks"], tmp_path, BAG | {"model.view_pool": pool, "task.kind": "multiclass"})
    ).dir
    model, stored = dualtrain.load(run).module, scores_of(run / "predictions.csv")
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(2, 1, 1) for key in ("mean", "std"))
    for index, scores in enumerate(stored, 32):
        images = (
            torch.from_numpy(np.load(sets["stacks"].parent / f"images/{index}.npy")).permute(0, 3, 1, 2) / 255 - mean
        ) / std
        features = model.task_head.features(model(images), torch.ones(1, len(images), dtype=bool), None)
        assert model.task_head(features).softmax(1)[0].tolist() == pytest.approx(scores, abs=1e-5)
    assert on_raw_files(run, sets["stacks"], micro_batch=3) == pytest.approx(stored, abs=1e-5)
    assert 0 < np.abs(on_raw_files(run, sets["stacks"], flips="horizontal") - stored).max() < 0.1


def test_the_head_is_given_each_drawn_images_place_in_its_scan_or_slide(sets, tmp_path):
    def positions(shards, sample):
        recipe = tiny_recipe(shards, tmp_path, {"data.views": {"count": 4, "pick": "even"}})
        dataset, cropping = Dataset.of(recipe), Cropping.of(recipe)
        requests = scoring_requests(np.array([sample]), cropping, dataset.shapes.sizes, Share(0, 1, 1))
        options = {"workers": 1, "prefetch": 1, "allocate": lambda shape, dtype: torch.empty(shape, dtype=dtype)}
        with closing(Loader(dataset, cropping, warn=print, **options)) as loader:
            return next(loader.batches(requests)).positions[0].tolist()

    ten_slices = Dataset.of(tiny_recipe(sets["stacks"], tmp_path)).ids.to_pylist().index("9")
    assert positions(sets["stacks"], ten_slices) == [[1, 8], [3, 6], [6, 3], [8, 1]]
    slides = dualtrain.pack(write_set(tmp_path, one_tile_of_50, 2), tmp_path / "shards", mpp=0.5, tile_size=TILE).path
    assert positions(slides, 1) == [[1, 7], [2, 9], [4, 2], [5, 4]]


def test_views_of_several_files_are_drawn_too(table_shards, tmp_path):
    def seen(**views):
        keys = {
            "data.views": {"by": ["label", "split"], "count": 2, **views},
            "train": {"image_size": 16, "batch_size": 3, "epochs": 8},
        }
        return len(
            torch.cat(
                [each.flatten(0, 1) for each, _ in dualtrain.batches(tiny_recipe(table_shards, tmp_path, keys))]
            ).unique(dim=0)
        )

    assert seen(pick="first") == seen(pick="even") == 6 and seen() > 24


@pytest.mark.slow
def test_slides_with_one_telling_tile_of_50_are_learned_and_the_heat_map_finds_it(tmp_path):
    table = write_set(tmp_path, one_tile_of_50, 60)
    shards = dualtrain.pack(table, tmp_path / "shards", mpp=0.5, tile_size=TILE).path
    keys = {"task.kind": "binary", "data.views": {"count": 40, "pick": "random"}, "model.view_pool": "attention"}
    keys |= {
        "train.batch_size": 8,
        "train.norm_batch": 8,
        "train.epochs": 14,
        "train.optimizer": "adamw",
        "train.lr": 0.02,
    }
    run = dualtrain.train(tiny_recipe(shards, tmp_path / "run", keys))
    assert run.metrics["accuracy"] >= 0.9
    assert on_raw_files(run.dir, shards) == pytest.approx(scores_of(run.dir / "predictions.csv"), abs=1e-5)
    for source in (table, shards):
        result = dualtrain.explain(run.dir, source, tmp_path / "maps", limit=6)
        maps, tiles = result.maps[1::2], result.attention.sort_by("attention").to_pylist()
        strongest = {row["id"]: (row["y"] // TILE - 1, row["x"] // TILE - 1) for row in tiles}
        assert len(tiles) == 300 and [strongest[n] for n in "135"] == [marked_tile(n) for n in (1, 3, 5)]
        drawn = np.asarray(Image.open(tmp_path / "maps/0002-1.attention.jpg"))[TILE + 1 :: TILE, TILE + 1 :: TILE, 2]
        assert divmod(int(drawn.argmin()), drawn.shape[1]) == marked_tile(1)  # Yellow has the least blue.
        assert [(y // TILE - 1, x // TILE - 1) for x, y in (each.peak for each in maps)] == [
            marked_tile(n) for n in (1, 3, 5)
        ]
        assert Image.open(maps[0].path).size == (12 * TILE, 7 * TILE)


@pytest.mark.slow
def test_a_transformer_gets_the_same_tile_coordinates_from_raw_slides_and_is_exported_only_for_scans(sets, tmp_path):
    keys = BAG | {"model.view_pool": "transformer", "task.kind": "binary", "train.lr": 0.01}
    table = write_set(tmp_path, one_tile_of_50, 12)
    shards = dualtrain.pack(table, tmp_path / "shards", mpp=0.5, tile_size=TILE, max_tiles=10).path
    run = dualtrain.train(tiny_recipe(shards, tmp_path / "slides", keys)).dir
    assert on_raw_files(run, shards) == pytest.approx(scores_of(run / "predictions.csv"), abs=1e-5)
    model, calls = dualtrain.load(run, micro_batch=1), []
    task_head(model.module).sequence.register_forward_hook(lambda *_: calls.append(1))
    model(sorted((tmp_path / "images").iterdir())[:3])
    assert len(calls) == 1 + 3  # After the first of all chunks, and after each slide's last.
    with pytest.raises(dualtrain.UserError, match="coordinates"):
        dualtrain.export(run, tmp_path / "model.pt2")
    run = dualtrain.train(tiny_recipe(sets["stacks"], tmp_path / "scans", keys)).dir
    assert dualtrain.export(run, tmp_path / "model.pt2").difference < 1e-4


@pytest.mark.parametrize("pick", ["first", "even"])
def test_raw_files_of_several_frames_in_groups_give_the_scores_of_validation(tmp_path, pick):
    table = write_set(tmp_path, stack_of_slices, 72)
    write_table(table, [row | {"patient": f"{n // 6}-{n % 2}"} for n, row in enumerate(read_table(table))])
    shards = dualtrain.pack(table, tmp_path / "shards", frames=True).path
    views = {"data.views": {"by": "patient", "count": 2, "pick": pick}}
    run = dualtrain.train(tiny_recipe(shards, tmp_path / "run", BAG | views)).dir
    stored = scores_of(run / "predictions.csv")
    assert len(np.unique(stored[:, 0])) == 8
    assert on_raw_files(run, shards) == pytest.approx(stored, abs=1e-5)
