import json

import numpy as np
import pytest
from PIL import Image

import dualtrain
from tests.support.marks import write_marked
from tests.support.results import read_table
from tests.support.tables import table_row
from tests.support.tiny import tiny_recipe

CNN = {"model.name": "test_resnet", "model.args": {"output_stride": 8}}
VIT = {"model.name": "test_vit", "model.args": {"depth": 3, "patch_size": 8}}
CASES = {
    "a CNN on whole images": (None, CNN | {"train.image_size": 64}),
    "a ViT through a mirrored crop": (
        dualtrain.Roi(foreground=True, mirror="left"),
        VIT | {"train.image_size": [40, 48]},
    ),
    "a CNN through patches": (
        dualtrain.Roi(foreground=True, patches=9, patch_size=32),
        CNN | {"train.image_size": 16, "model.view_pool": "attention"},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_peak_lies_on_a_planted_mark_in_9_of_10(case, tmp_path):
    (roi, keys), (table, places) = CASES[case], write_marked(tmp_path, 136, mark=12)
    shards = dualtrain.pack(table, tmp_path / "shards", roi=roi).path
    learning = {
        "task.kind": "binary",
        "train.optimizer": "adamw",
        "train.lr": 2e-3,
        "train.epochs": 8,
        "train.norm_batch": 16,
    }
    run = dualtrain.train(tiny_recipe(shards, tmp_path / "run", learning | keys))
    result = dualtrain.explain(run.dir, tmp_path / "marked.csv", tmp_path / "maps")
    misses = [np.abs(np.subtract(each.peak, places[each.id])).max() for each in result.maps]
    assert len(misses) == 20 and np.mean(np.less_equal(misses, 6)) >= 0.9, (misses, run.metrics)
    first, scores = result.maps[0], dualtrain.predict(run.dir, tmp_path / "marked.csv").to_arrow()["score_1"]
    assert Image.open(first.path).size == first.heat.shape[::-1] == (128, 96)
    assert first.heat[first.peak[::-1]] > 0.9 and first.score == pytest.approx(scores[0].as_py(), abs=1e-5)


def test_views_get_a_picture_each_and_a_second_call_replaces_only_its_own_files(table_shards, tmp_path):
    keys = {"data.views": {"by": ["patient", "label"], "count": 2}, "train.batch_size": 8, "data.inputs": "amount"}
    run = dualtrain.train(tiny_recipe(table_shards, tmp_path / "run", keys | {"train.epochs": 1}))
    (tmp_path / "maps").mkdir()
    (tmp_path / "maps/mine.jpg").write_text("mine")
    dualtrain.explain(run.dir, out=tmp_path / "maps")
    raw, packed = (
        dualtrain.explain(run.dir, each, tmp_path / "maps", limit=1, label="red")
        for each in (table_shards.parent / "table.csv", table_shards)
    )
    assert [(each.id, each.image, each.label) for each in raw.maps] == [
        ("p0_blue", table_row(n)["image"], "red") for n in (0, 3)
    ]
    assert all(np.allclose(one.heat, other.heat) for one, other in zip(raw.maps, packed.maps, strict=True))
    assert len(list((tmp_path / "maps").glob("[!.]*"))) == 4 and len(read_table(tmp_path / "maps/heat-maps.csv")) == 2
    with pytest.raises(dualtrain.UserError, match="Did you mean red"):
        dualtrain.explain(run.dir, label="redd")


def test_without_input_each_of_the_worst_is_explained_by_the_fold_that_held_it_out(recipe, tiny_shards, tmp_path):
    run = dualtrain.train(recipe, {"data.validation": {"folds": 2, "fold": "all"}, "train.epochs": 1})
    worst, maps = (
        dualtrain.evaluate(run.dir).rows.to_pylist()[:12],
        dualtrain.explain(run.dir, out=tmp_path / "maps").maps,
    )
    assert [(each.id, each.label) for each in maps] == [(row["id"], row["prediction"]) for row in worst]
    assert [each.score for each in maps] == pytest.approx(
        [row[f"score_{row['prediction']}"] for row in worst], abs=1e-5
    )
    (mean,) = dualtrain.explain(run.dir, tiny_shards, tmp_path / "maps", limit=1).maps
    assert mean.score == pytest.approx(
        dualtrain.load(run.dir)([tiny_shards.parent / "images/0000.png"]).max(), abs=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [15, 0])
def test_the_report_has_curves_and_the_heat_maps_that_there_was_time_for(recipe, monkeypatch, seconds):
    from sklearn.metrics import roc_auc_score

    monkeypatch.setattr("dualtrain.training.heat_maps._SECONDS", seconds)
    run = dualtrain.train(recipe, {"train.lr": 1e-4, "run.report": True})
    review, page = json.loads((run.dir / "review.json").read_text()), (run.dir / "report.html").read_text()
    assert page.count('alt="Heat map"') == len(review["mistakes"]) * bool(seconds) and review["mistakes"]
    assert ("dualtrain explain" in page) == (not seconds) and "Calibration" in page
    rows, (x, y) = read_table(run.dir / "predictions.csv"), review["curves"]["red"]["roc"]
    area = roc_auc_score([int(row["id"][:4]) % 3 == 2 for row in rows], [float(row["score_red"]) for row in rows])
    assert (np.diff(x) * np.add(y[1:], y[:-1])).sum() / 2 == pytest.approx(area, abs=1e-3)


def test_a_call_that_draws_nothing_keeps_the_earlier_pictures(recipe, tmp_path):
    run = dualtrain.train(recipe, {"train.epochs": 1})
    (kept,) = dualtrain.explain(run.dir, out=tmp_path / "maps", limit=1).maps
    (tmp_path / "bad.png").write_text("no image")
    for given, message in ((tmp_path / "bad.png", "readable"), (tmp_path, "lies within --input")):
        with pytest.raises(dualtrain.UserError, match=message):
            dualtrain.explain(run.dir, given, tmp_path / "maps")
    assert kept.path.exists()
