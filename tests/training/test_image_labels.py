"""`data.image_label`, from the table to each command's rows."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

import dualtrain
from dualtrain.tasks.base import LossOptions
from dualtrain.tasks.image_labels import ImageLoss
from dualtrain.training.job import Job
from tests.support.dicoms import write_series
from tests.support.instruments import slice_labels, write_labelled_stacks, write_set
from tests.support.results import read_table
from tests.support.tables import write_table
from tests.support.tiny import tiny_recipe

KEYS = {"data.image_label": "bright", "data.views.count": 4, "train.batch_size": 8, "model.view_pool": "transformer"}
ALONE = KEYS | {"data.label": "bright"}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    table = write_labelled_stacks(tmp_path_factory.mktemp("stacks"))
    return dualtrain.pack(table, table.parent / "shards", frames=True).path


@pytest.fixture(scope="module")
def run(shards):
    keys = ALONE | {"train.optimizer": "adamw", "train.lr": 0.003, "train.epochs": 6, "run.report": True}
    return dualtrain.train(tiny_recipe(shards, shards.parent / "run", keys))


def scores_of(rows):
    return [float(row["score_1"]) for row in rows]


def with_cells(shards, folder, cell_of, keys=KEYS):
    table = write_table(folder / "cells.csv", [{"image": n, "bright": cell_of(n)} for n in range(48)])
    return tiny_recipe(shards, folder / "run", keys | {"data.table": table})


def test_slices_are_learned_from_drawn_ones_and_each_gets_a_row_and_a_metric(run):
    rows = read_table(run.dir / "predictions.images.csv")
    expected = [(str(n), str(at), str(label)) for n in range(32, 48) for at, label in enumerate(slice_labels(n), 1)]
    assert [(row["id"], row["frame"], row["prediction"]) for row in rows] == expected
    assert run.metrics["image_roc_auc"] == roc_auc_score([label == "1" for *_, label in expected], scores_of(rows))
    truth = dualtrain.evaluate(run.dir).rows.to_pydict()
    assert dict(zip(truth["id"], truth["truth"], strict=True)) == {
        str(n): str(max(slice_labels(n))) for n in range(32, 48)
    }


def test_predict_and_load_give_the_rows_of_validation(run, shards, tmp_path):
    stored = read_table(run.dir / "predictions.images.csv")
    for source in (shards, shards.parent / "labels.csv"):
        result = dualtrain.predict([run.dir, run.dir], source, tmp_path / "out.csv", micro_batch=3)
        rows = read_table(tmp_path / "out.images.csv")
        assert len(rows) == len(result.images) == sum(len(slice_labels(n)) for n in range(48))
        assert [row["frame"] for row in rows[-len(stored) :]] == [row["frame"] for row in stored]
        assert scores_of(rows[-len(stored) :]) == pytest.approx(scores_of(stored), abs=1e-5)
    found = dualtrain.load(run.dir).image_scores([shards.parent / f"images/{n}.npy" for n in (46, 47)])
    assert [len(each) for each in found] == [len(slice_labels(n)) for n in (46, 47)]
    assert np.concatenate(found)[:, 1] == pytest.approx(scores_of(stored)[-sum(map(len, found)) :], abs=1e-5)
    with pytest.raises(dualtrain.UserError, match="scores for each image"):
        dualtrain.export(run.dir, tmp_path / "model.pt2")


def test_an_unreadable_file_gets_a_blank_row_and_moves_no_other(run, shards, tmp_path):
    (tmp_path / "0.npy").write_bytes(b"damaged")
    (tmp_path / "47.npy").write_bytes((shards.parent / "images/47.npy").read_bytes())
    blank, *rows = dualtrain.predict(run.dir, tmp_path).images.to_pylist()
    assert (blank["image"], blank["frame"], blank["score_1"]) == ("0.npy", None, None)
    stored = [row for row in read_table(run.dir / "predictions.images.csv") if row["id"] == "47"]
    assert scores_of(rows) == pytest.approx(scores_of(stored), abs=1e-5)


def test_evaluate_derives_the_bags_labels_of_other_data(run, shards):
    assert dualtrain.evaluate(run.dir, shards).rows["truth"].to_pylist().count("1") == 8
    with pytest.raises(dualtrain.UserError, match="Pack"):
        dualtrain.evaluate(run.dir, shards.parent / "labels.csv")


def test_explain_draws_the_attention_along_a_scan(run, shards, tmp_path, capsys):
    for name in ("0.npy", "1.npy"):
        dualtrain.explain(run.dir, shards.parent / "images" / name, tmp_path)
    assert "Explaining 1 " in capsys.readouterr().err
    rows = read_table(tmp_path / "attention.csv")
    assert [int(row["frame"]) for row in rows] == list(range(1, len(slice_labels(1)) + 1))
    assert sum(float(row["attention"]) for row in rows) == pytest.approx(1)
    assert [path.name for path in tmp_path.glob("*.attention.jpg")] == ["0001-1.attention.jpg"]


def test_the_loss_is_each_bags_mean_over_its_labelled_images(shards, tmp_path):
    job = Job.of_data(tiny_recipe(shards, tmp_path, KEYS | {"task.image_weight": 3}))
    logits, labels = torch.randn(3, 3, 1), torch.tensor([[1, np.nan, 0], [1, np.nan, np.nan], [np.nan] * 3])[..., None]
    first, second = (F.binary_cross_entropy_with_logits(logits[at], labels[at]) for at in ((0, [0, 2]), (1, 0)))
    found = ImageLoss(job.recipe, job.labels.encoding.image_task, LossOptions(torch.tensor))(logits, labels)
    torch.testing.assert_close(found, 3 * torch.stack([first, second, torch.tensor(0.0)]))


@pytest.mark.parametrize(
    ("kind", "items", "of_bag"), [("multiclass", "bac", [0]), ("regression", ["0.5", "1.5", "4"], [1.875])]
)
def test_a_bags_label_is_its_most_common_class_or_its_mean(shards, tmp_path, kind, items, of_bag):
    def cell(n):
        return str([items[[1, 0, 1, 2][at % 4]] for at in range(len(slice_labels(n)))])

    job = Job.of_data(with_cells(shards, tmp_path, cell, ALONE | {"task.kind": kind}))
    assert len(slice_labels(2)) == 4 and job.labels.truth[job.dataset.ids.to_pylist().index("2")].tolist() == of_bag


def test_all_folds_with_some_scans_slices_unlabelled_beside_the_bags_labels(shards, tmp_path):
    keys = KEYS | {"model.view_pool": "mean", "train.epochs": 1, "data.validation": {"folds": 2, "fold": "all"}}
    run = dualtrain.train(
        with_cells(shards, tmp_path, lambda n: " ".join(map(str, slice_labels(n))) * (n % 3 > 0), keys)
    )
    rows = read_table(run.dir / "predictions.images.csv")
    assert sorted(row["id"] for row in rows) == sorted(str(n) for n in range(48) for _ in slice_labels(n))
    assert 0 <= run.metrics["image_roc_auc"] <= 1


@pytest.mark.slow
def test_whole_bags_of_cached_features_at_two_lengths_give_the_rows_of_predict(tmp_path):
    def stack(folder, index, random):
        np.save(folder / f"{index}.npy", random.integers(0, 255, (3 + 6 * index, 16, 16, 1), dtype=np.uint8))

    rows = read_table(write_set(tmp_path, stack, 12))
    for index, row in enumerate(rows):
        row |= {"bright": "0 1 1 " * (1 + 2 * index), "split": "val" if index % 5 < 2 else "train"}
    shards = dualtrain.pack(write_table(tmp_path / "labels.csv", rows), tmp_path / "shards", frames=True).path
    keys = KEYS | {"data.views": {"pick": "all"}, "train.epochs": 1, "train.freeze": "backbone"}
    keys |= {"train.batch_size": 2, "train.norm_batch": 1, "hardware.micro_batch": 1}
    stored = read_table(dualtrain.train(tiny_recipe(shards, tmp_path / "run", keys)).dir / "predictions.images.csv")
    predicted = dualtrain.predict(tmp_path / "run", tmp_path / "labels.csv").images.to_pylist()
    assert scores_of(stored) == pytest.approx(scores_of(row for row in predicted if int(row["id"]) % 5 < 2), abs=1e-5)


def test_init_finds_series_and_labels_of_slices_and_unsorted_ones_are_refused(shards, tmp_path):
    def written(shards, label):
        recipe = dualtrain.load_recipe(dualtrain.init(shards, tmp_path / f"{label}.yaml", label=label))
        return recipe.data.views.by, recipe.data.image_label, recipe.model.view_pool

    assert written(shards, "label") == ([], None, "transformer")
    assert written(shards, "bright") == ([], "bright", "transformer")
    pytest.importorskip("pydicom")
    table = write_series(tmp_path / "slices.csv", tmp_path / "scans", 10)
    series = dualtrain.pack(table, tmp_path / "series", series=True).path
    assert written(series, "bleed") == (["series"], "bleed", "transformer")
    keys = {"data.views.by": "patient_id", "data.label": "patient_id", "data.validation": None}
    unsorted = tiny_recipe(dualtrain.pack(table, tmp_path / "files").path, tmp_path, keys | {"model.view_pool": "gru"})
    with pytest.raises(dualtrain.UserError, match="--series"):
        Job.of_data(unsorted)


def test_lists_of_labels_never_become_classes_for_one_wrong_length_or_a_missing_key(shards, tmp_path):
    rows = read_table(shards.parent / "labels.csv")[:12]
    rows[5]["bright"] += " 0"
    table = write_table(tmp_path / "labels.csv", rows)
    miscounted = dualtrain.pack(table, tmp_path / "shards", images=shards.parent / "images", frames=True).path
    with pytest.raises(dualtrain.UserError, match=r"has 7 image\(s\), and its cell .* has 8 label"):
        dualtrain.init(miscounted, tmp_path / "scans.yaml", label="bright")
    with pytest.raises(dualtrain.UserError, match=r"data\.image_label=bright"):
        Job.of_data(tiny_recipe(shards, tmp_path, {"data.label": "bright"}))


@pytest.mark.parametrize(
    ("cell", "keys", "message"),
    [
        ("0 1", {}, r"has 3 image\(s\), and its cell .* has 2 label"),
        ("", {}, "is empty|is blank"),
        ("", {"augment.mixup": 0.2}, "mixup"),
        ("", {"data.views.pick": "first"}, "leave images out"),
    ],
)
def test_what_can_not_be_learned_is_refused(shards, tmp_path, cell, keys, message):
    with pytest.raises(dualtrain.UserError, match=message):
        Job.of_data(with_cells(shards, tmp_path, lambda _: cell, KEYS | keys))
