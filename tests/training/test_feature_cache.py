"""Training on cached features. The reference is the same recipe with `hardware.feature_cache=off`."""

import shutil
import signal
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pytest
import torch

import dualtrain
from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.cli.plan_text import plan_text
from dualtrain.inference.shared_backbone import SharedBackbone
from dualtrain.loading.feature_store import FeatureStore, reserve_room
from dualtrain.planning import feature_cache
from dualtrain.resolving.resolver import resolve
from tests.support.faults import for_planning
from tests.support.instruments import TILE, one_tile_of_50, write_set
from tests.support.layouts import run
from tests.support.network import TinyNormNet
from tests.support.results import largest_difference, read_summary, read_table, read_weights
from tests.support.scenarios import observations, train_all
from tests.support.tiny import pack_tiny, tiny_pixels, tiny_recipe, write_recipe

LENGTHS = [3, 66, 34, 1, 9, 2, 5, 33]
"""They are padded to 33 or 66."""
OFF = {"hardware.feature_cache": "off"}
FROZEN = {"train.freeze": "backbone", "train.lr": 1}
TURNED = {"augment": {"flip": "horizontal", "quarter_turns": True}}
BAGS = {"task.kind": "binary", "model.view_pool": "attention", "train.batch_size": 4, "train.norm_batch": 4}
WHOLE = BAGS | {"data.views": {"count": 4, "pick": "all"}, "augment.flip": "both", "hardware.micro_batch": 4}
FOR_REPLICAS = WHOLE | {"augment.flip": "vertical", "hardware.micro_batch": 1, "train.epochs": 4}
WHOLE_AS_PIXELS = OFF | {"data.views.count": max(LENGTHS)}


def stack(folder, index, random):
    shape = (LENGTHS[index % len(LENGTHS)], 1, 1, 2)
    pixels = random.integers(0, 128, shape) + random.integers(0, 128, (shape[0], 16, 16, 2))
    np.save(folder / f"{index}.npy", pixels.astype(np.uint8))


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    table = write_set(tmp_path_factory.mktemp("bags"), stack, 18)
    return dualtrain.pack(table, table.parent / "shards", frames=True).path


def frozen_in(folder, shards, name, keys=None):
    """The recipes of one folder share a cache."""
    own = FROZEN | {"hardware.cache_dir": folder / "cache"}
    return dualtrain.load_recipe(tiny_recipe(shards, folder / name, own), keys or {})


@pytest.fixture
def frozen(tmp_path):
    return partial(frozen_in, tmp_path)


@pytest.fixture(scope="module")
def first(tiny_shards, tmp_path_factory):
    return dualtrain.train(frozen_in(tmp_path_factory.mktemp("first"), tiny_shards, "run")).dir


@pytest.fixture
def stored(first, tmp_path):
    """Starts this test's cache as a copy of the one that `first` filled, and gives its one file of features."""
    (path,) = shutil.copytree(first.parent / "cache", tmp_path / "cache").rglob("*.features")
    return path


@pytest.fixture(scope="module")
def whole(bags, tmp_path_factory):
    """A run on whole bags, and how many passes filled its cache."""
    with counting_images() as counts:
        return dualtrain.train(frozen_in(tmp_path_factory.mktemp("whole"), bags, "run", WHOLE)).dir, len(counts)


@contextmanager
def counting_images():
    """Yields a list with the number of images in each pass through the real backbone."""
    counts, forward = [], TinyNormNet.forward_features

    def counted(self, images):
        if type(images) is torch.Tensor and not images.is_meta and not for_planning():
            counts.append(len(images))
        return forward(self, images)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TinyNormNet, "forward_features", counted)
        yield counts


def scores_in(path):
    return np.array([[float(cell) for name, cell in row.items() if "score" in name] for row in read_table(path)])


def used_the_cache(folder):
    return "caching features" in read_summary(folder)["seconds"]


def assert_alike(cached, plain, tolerance=1e-5):
    assert used_the_cache(cached) and not used_the_cache(plain)
    assert largest_difference(read_weights(cached), read_weights(plain)) < tolerance
    assert scores_in(cached / "predictions.csv") == pytest.approx(scores_in(plain / "predictions.csv"), abs=tolerance)


def assert_like_uncached(recipe, changes=OFF, tolerance=1e-5):
    plain = dualtrain.train(recipe, changes | {"run.dir": f"{recipe.run.dir}-plain"}).dir
    assert_alike(dualtrain.train(recipe).dir, plain, tolerance)


ONE_STEP = {"train.batch_size": 64, "hardware.micro_batch": 64}
CASES = {
    "timm's classifier": TURNED | {"model.dropout": 0.3, "train.epochs": 7} | ONE_STEP,
    "a transformer in bf16": {"model.name": "test_vit", "hardware.precision": "bf16", "train.lr": 0.01},
    "our head": {"task.kind": "retrieval", "model.pool": "gem", "model.embedding": 4, "train.ema": 0.5},
    "the first of two stages": {"stages": [{"epochs": 2}, {"epochs": 1, "freeze": 0, "lr": 0.01}], "train.epochs": 3}
    | {"train.image_size": 12, "model.mean": 0.2},
}


@pytest.mark.parametrize("case", CASES)
def test_the_cache_changes_no_result(frozen, tiny_shards, case):
    assert_like_uncached(frozen(tiny_shards, "run", CASES[case]), tolerance=2e-3 if "bf16" in case else 1e-5)


def test_drawn_views_are_those_of_the_uncached_run(frozen, bags):
    keys = BAGS | {"data.views": {"count": 8}, "augment.flip": "vertical", "train.epochs": 6}
    keys |= {"model.view_pool": "transformer", "train.lr": 0.01, "train.batch_size": 12, "hardware.micro_batch": 12}
    assert_like_uncached(frozen(bags, "run", keys))


def test_whole_bags_give_what_their_pixels_do_however_they_are_padded(frozen, bags, whole):
    plain = dualtrain.train(frozen(bags, "plain", WHOLE), WHOLE_AS_PIXELS).dir
    assert_alike(whole[0], plain)
    assert_alike(dualtrain.train(frozen(bags, "singly", WHOLE | {"hardware.micro_batch": 1})).dir, plain)


@pytest.fixture(scope="module")
def on_pixels(bags, tmp_path_factory):
    """The run that the replicas of each layout must equal."""
    recipe = frozen_in(tmp_path_factory.mktemp("pixels"), bags, "run", FOR_REPLICAS)
    return dualtrain.train(recipe, WHOLE_AS_PIXELS | {"hardware.micro_batch": 4}).dir


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ranks", pytest.param("xla", marks=pytest.mark.xla)])
def test_replicas_fill_the_cache_and_learn_the_same(frozen, bags, tiny_shards, on_pixels, tmp_path, layout):
    recipes = {"bags": frozen(bags, "bags", FOR_REPLICAS), "images": frozen(tiny_shards, "images")}
    train_all(layout, tmp_path, recipes, replicas=2)
    assert_alike(tmp_path / "bags", on_pixels)
    assert_alike(tmp_path / "images", dualtrain.train(frozen(tiny_shards, "plain", OFF)).dir)
    if layout == "xla":
        seen = observations(tmp_path, "bags")[0]
        assert seen["after"]["fallbacks"] == []
        assert seen["steps"][-1]["compilations"] == seen["steps"][6]["compilations"]


def test_folds_and_later_runs_compute_each_image_once(frozen, tiny_shards):
    keys = {"data.validation": {"folds": 2, "fold": "all"}, "train.epochs": 1, "hardware.memory": "min"}
    with counting_images() as counts:
        dualtrain.train(frozen(tiny_shards, "folds", keys))
        dualtrain.train(frozen(tiny_shards, "other", {"train.lr": 0.3, "model.dropout": 0.1}))
    assert sum(counts) == 80


@pytest.mark.slow
def test_predict_shares_the_backbone_among_folds_and_reads_the_cache(frozen, bags, tmp_path, monkeypatch):
    keys = WHOLE | {"data.validation": {"folds": 2, "fold": "all"}, "augment.flip": "horizontal", "train.epochs": 1}
    folds = dualtrain.train(frozen(bags, "folds", keys | {"data.views.count": 40})).dir

    def predicted(source):
        with counting_images() as counts:
            dualtrain.predict(folds, source, tmp_path / "scores.csv", flips="horizontal")
        return scores_in(tmp_path / "scores.csv"), sum(counts)

    (packed, for_packed), (raw, for_raw) = predicted(bags), predicted(bags.parent / "labels.csv")
    monkeypatch.setattr(SharedBackbone, "of", lambda *_: None)
    plain, for_plain = predicted(bags)
    assert packed == pytest.approx(plain, abs=1e-5) and raw == pytest.approx(plain, abs=1e-5)
    assert (for_packed, 2 * for_raw) == (0, for_plain)


def test_init_gives_slides_a_frozen_backbone_over_whole_bags(tmp_path):
    shards = dualtrain.pack(write_set(tmp_path, one_tile_of_50, 12), tmp_path / "shards", mpp=0.5, tile_size=TILE).path
    recipe = dualtrain.init(shards, tmp_path / "slides.yaml")
    assert dualtrain.load_recipe(recipe).data.views.pick == "all"
    assert dualtrain.plan(recipe, {"model.name": "test_resnet", "train.batch_size": 4}).plan.stage.fill_batch


def test_other_weights_sizes_and_pixels_never_meet_an_old_entry(frozen, tiny_shards, stored, tmp_path):
    changes = {
        "weights": {"run.seed": 1},
        "size": {"train.image_size": 12},
        "normalisation": {"model.mean": 0.2},
        "pixels": {"data.path": pack_tiny(tmp_path / "inverted", pixels=lambda index: 255 - tiny_pixels(index))},
    }
    for name, keys in changes.items():
        with counting_images() as counts:
            assert used_the_cache(dualtrain.train(frozen(tiny_shards, name, keys | ONE_STEP)).dir)
        assert sum(counts) >= 80, name  # The last pass is padded.


@pytest.mark.slow
def test_a_run_that_is_killed_or_stopped_while_it_fills_resumes_to_the_same_weights(
    frozen, bags, whole, tmp_path, monkeypatch
):
    unbroken, passes = whole
    recipe = write_recipe(tmp_path / "recipe.yaml", frozen(bags, "run", WHOLE))
    killed = run("single", "train", recipe, entry="tests.support.killed_while_caching", status=None)
    assert abs(killed.returncode) in (signal.SIGKILL, 128 + signal.SIGKILL)
    with counting_images() as counts:
        with monkeypatch.context() as patch:
            patch.setattr(feature_cache, "PASSES_A_WRITE", 1)
            patch.setattr(EagerBackend, "interrupted", lambda _: len(counts) >= 3)
            assert read_summary(dualtrain.train(recipe).dir).items() >= {"stop_reason": "signal", "step": 0}.items()
        dualtrain.train(recipe)
    assert len(counts) == passes - 2
    assert largest_difference(read_weights(tmp_path / "run"), read_weights(unbroken)) == 0
    assert not list((tmp_path / "cache").rglob("*.draft"))


def test_an_unreadable_image_is_left_out_alike_and_read_again_once_it_is_mended(frozen, tiny_shards, tmp_path):
    shards = shutil.copytree(tiny_shards, tmp_path / "shards")
    sound = (tar := next(shards.glob("*.tar"))).read_bytes()
    at = sound.index(b"IDAT") + 20
    tar.write_bytes(sound[:at] + bytes(8) + sound[at + 8 :])
    keys = {"model.embedding": 4, "train.lr": 0.01}
    assert_like_uncached(frozen(shards, "damaged", keys), tolerance=1e-4)
    tar.write_bytes(sound)
    dualtrain.train(frozen(shards, "mended", keys))
    assert [read_summary(tmp_path / name)["unreadable_reads"] for name in ("damaged", "mended")] == [2, 0]


def test_a_file_that_was_cut_short_is_computed_again(frozen, tiny_shards, first, stored):
    stored.write_bytes(stored.read_bytes()[:-24])
    assert largest_difference(read_weights(dualtrain.train(frozen(tiny_shards, "again")).dir), read_weights(first)) == 0


REASONS = {
    "augment.rotate": {"augment.rotate": 5},
    "drop_path_rate=0": {"model.name": "blocks_net"},
    "earlier stage": {"stages": [{"epochs": 1, "freeze": 0}, {"epochs": 2}], "train.epochs": 3},
    "no less work": TURNED,
}


@pytest.mark.parametrize("reason", REASONS)
def test_the_plan_says_why_there_is_no_cache(frozen, tiny_shards, reason):
    result = dualtrain.plan(frozen(tiny_shards, "run", REASONS[reason]))
    assert reason in plan_text(result) and not any(stage.fill_batch for stage in result.plan.stages)


def test_without_room_a_run_takes_pixels_and_whole_bags_are_refused(frozen, tiny_shards, bags, tmp_path, capsys):
    assert not used_the_cache(dualtrain.train(frozen(tiny_shards, "run", {"hardware.feature_cache": "1KB"})).dir)
    assert "No feature cache" in capsys.readouterr().err and not list((tmp_path / "cache").rglob("*.features"))
    for keys, reason in (({"hardware.feature_cache": "1KB"}, "leaves"), ({"train.freeze": 0}, "is trained")):
        with pytest.raises(dualtrain.UserError, match=f"pick=all .* {reason}"):
            dualtrain.train(frozen(bags, "bags", WHOLE | keys))


def test_the_store_that_was_used_longest_ago_gives_way_unless_it_is_in_use(tmp_path):
    def fill(name, held):
        store = FeatureStore(tmp_path / (32 * name), (250,), torch.float32)
        if not (reason := reserve_room(tmp_path, {store.folder: store.header_bytes + 100_000}, "320KB", held)):
            store.add(0, np.arange(100), np.ones((100, 250), np.float32))
        return reason

    with ExitStack() as running:
        fill("a", running)
        for name in "bcd":
            with ExitStack() as finished:
                fill(name, finished)
        assert sorted(path.parent.name[0] for path in tmp_path.rglob("*.features")) == ["a", "c", "d"]
        assert [bool(fill(name, running)) for name in "ef0"] == [False, False, True]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.features")) <= 320_000


def test_a_block_that_another_process_is_filling_is_waited_for(frozen, tiny_shards, stored, tmp_path, monkeypatch):
    aside = stored.rename(tmp_path / "aside")
    with ExitStack() as other, counting_images() as counts:
        assert other.enter_context(FeatureStore(stored.parent, (6,), torch.float32).claim(0, 0))
        monkeypatch.setattr(feature_cache, "sleep", lambda _: (aside.rename(stored), other.close()))
        assert used_the_cache(dualtrain.train(frozen(tiny_shards, "second")).dir)
    assert counts == []


def test_a_frozen_backbone_gets_whole_bags_and_no_crops_by_default(bags, whole):
    content = {
        "data": {"path": str(bags)},
        "model": {"name": "tiny_norm_net", "init_from": str(whole[0] / "model.safetensors")},
    }
    chosen = [
        resolve(dualtrain.load_recipe(content, keys)).recipe for keys in (FROZEN, FROZEN | {"augment.zoom": 0.1}, {})
    ]
    assert [(each.data.views.pick, each.augment.crop_scale[0]) for each in chosen] == [
        ("all", 1),
        ("random", 1),
        ("random", 0.8),
    ]
