import pytest
from sklearn.metrics import roc_auc_score

import dualtrain
from tests.support.results import read_summary, read_table
from tests.support.tables import table_row
from tests.support.tiny import tiny_recipe

BINARY = {"task.kind": "binary", "data.label": "is_red"}


@pytest.mark.parametrize("split", [{"folds": 3, "group": "patient"}, {"column": "fold"}])
@pytest.mark.slow
def test_all_folds_resume_from_a_copy_and_give_each_sample_one_row(table_shards, tmp_path, split):
    recipe = tiny_recipe(table_shards, tmp_path / "whole", BINARY | {"data.validation": split | {"fold": "all"}})
    whole = dualtrain.train(recipe)
    rows = read_table(whole.dir / "predictions.csv")
    assert [row["id"] for row in rows] == [table_row(index)["image"] for index in range(96)]
    truth = [table_row(index)["is_red"] for index in range(96)]
    assert whole.metrics["roc_auc"] == pytest.approx(roc_auc_score(truth, [float(row["score_1"]) for row in rows]))
    patients = [
        {int(row["id"][:4]) // 4 for row in read_table(whole.dir / f"fold-{n}/predictions.csv")} for n in range(3)
    ]
    assert sum(map(len, patients)) == 24

    part = dualtrain.train(recipe, {"run.dir": tmp_path / "part", "run.stop_at_step": 3})
    assert (part.status, part.step) == ("stopped", 3) and not (part.dir / "fold-1").exists()
    resumed = dualtrain.train(recipe, {"run.dir": tmp_path / "resumed", "run.resume_from": part.dir})
    assert read_table(resumed.dir / "predictions.csv") == rows
    assert read_summary(resumed.dir)["status"] == "finished"


def test_one_deadline_covers_all_folds(table_shards, tmp_path, monkeypatch):
    from dualtrain.training import folds

    deadlines, run = [], folds.run_replica
    monkeypatch.setattr(
        folds, "run_replica", lambda job, deadline, *rest: deadlines.append(deadline) or run(job, deadline, *rest)
    )
    recipe = tiny_recipe(
        table_shards, tmp_path, {"data.validation": {"folds": 2, "fold": "all"}, "run.time_limit": "1h"}
    )
    assert dualtrain.train(recipe, started=1e9).summary["stop_reason"] == "time_limit"
    assert dualtrain.train(recipe, started=4e9).status == "finished"
    assert deadlines == [1e9 + 3600, 4e9 + 3600, 4e9 + 3600]


def test_one_fold_and_all_folds_never_share_a_folder(table_shards, tmp_path):
    for name, first, second in (("a", 0, "all"), ("b", "all", 0)):
        recipe = tiny_recipe(table_shards, tmp_path / name, {"data.validation": {"folds": 2}, "run.stop_at_step": 1})
        dualtrain.train(recipe, {"data.validation.fold": first})
        with pytest.raises(dualtrain.UserError, match=r"new run\.dir"):
            dualtrain.train(recipe, {"data.validation.fold": second})
