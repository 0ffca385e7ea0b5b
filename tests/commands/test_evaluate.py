import json
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import log_loss, roc_auc_score

import dualtrain
from dualtrain.cli.main import app
from tests.support.results import read_table
from tests.support.tables import table_row, write_table
from tests.support.tasks import TASKS
from tests.support.tiny import tiny_pixels, tiny_recipe

ROWS = [table_row(index) for index in range(96)]
FOLDS = {
    "task.kind": "binary",
    "data.label": "is_red",
    "data.validation": {"folds": 2, "fold": "all", "group": "patient"},
    "train.epochs": 1,
    "train.lr": 0.02,
}


@pytest.fixture(scope="module")
def runs(table_shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return [
        dualtrain.train(tiny_recipe(table_shards, folder / name, FOLDS | {"run.seed": seed}))
        for seed, name in enumerate("ab")
    ]


def positive(path):
    return np.array([float(row["score_1"]) for row in read_table(path)])


@pytest.mark.parametrize("task", TASKS)
def test_stored_scored_anew_and_as_new_data_each_task_gets_trainings_figures(task, table_shards, tmp_path):
    run = dualtrain.train(tiny_recipe(table_shards, tmp_path / "run", TASKS[task] | {"train.epochs": 1}))
    held_out = write_table(tmp_path / "held.csv", ROWS[64:])
    stored = dualtrain.evaluate(run.dir, out=tmp_path / "rows.csv")
    anew = dualtrain.evaluate(run.dir, image_size=16)
    raw = dualtrain.evaluate(run.dir, held_out, images=table_shards.parent / "images")
    for name, value in run.metrics.items():
        if name != "threshold":
            figures = [each.metrics[name].value for each in (stored, anew, raw)]
            assert figures == pytest.approx([value] * 3, abs=1e-4)
    (run.dir / "truth.parquet").unlink()  # As in a run of an earlier version.
    assert dualtrain.evaluate(run.dir).to_json()["metrics"] == stored.to_json()["metrics"]
    assert len(read_table(tmp_path / "rows.csv")) == 32


@pytest.mark.slow
def test_stored_predictions_need_neither_torch_nor_the_data(table_shards, tmp_path):
    shards = shutil.copytree(table_shards, tmp_path / "shards")
    run = dualtrain.train(tiny_recipe(shards, tmp_path / "run", FOLDS))
    shutil.rmtree(shards)
    code = "import sys, atexit; from dualtrain.cli.main import main; "
    code += "atexit.register(lambda: print('torch' in sys.modules, file=sys.stderr)); main()"
    done = subprocess.run([sys.executable, "-c", code, "evaluate", run.dir, "--json"], capture_output=True, text=True)
    figure = json.loads(done.stdout)["metrics"]["roc_auc"]
    assert figure["low"] <= figure["value"] == pytest.approx(run.metrics["roc_auc"]) and done.stderr == "False\n"
    with pytest.raises(dualtrain.UserError, match="Without --table, column side needs the data"):
        dualtrain.evaluate(run.dir, by="side")
    assert list(dualtrain.evaluate(run.dir, by="side", table=table_shards.parent / "table.csv").runs[0].by) == [
        "L",
        "R",
    ]


def test_rows_come_worst_first_and_slices_are_their_samples_metric(runs, tmp_path):
    result = dualtrain.evaluate(runs[0].dir, by="side", out=tmp_path / "rows.csv", metrics="roc_auc")
    rows, by_id = read_table(result.path), {row["image"]: row for row in ROWS}
    losses = [float(row["loss"]) for row in rows]
    assert losses == sorted(losses, reverse=True) and (result.samples, result.groups) == (96, 24)
    assert losses == pytest.approx([-np.log(float(row[f"score_{row['truth']}"])) for row in rows])
    assert all(
        (row["group"], int(row["truth"])) == (by_id[row["id"]]["patient"], by_id[row["id"]]["is_red"]) for row in rows
    )
    assert {row["id"] for row in rows if row["fold"] == "1"} == {
        row["id"] for row in read_table(runs[0].dir / "fold-1/predictions.csv")
    }
    left = [(int(row["truth"]), float(row["score_1"])) for row in rows if by_id[row["id"]]["side"] == "L"]
    assert result.runs[0].by["L"].metrics["roc_auc"].value == pytest.approx(roc_auc_score(*zip(*left, strict=True)))


def test_predict_load_and_evaluate_take_a_saved_blend_that_has_moved_with_its_runs(runs, table_shards, tmp_path):
    home = shutil.copytree(runs[0].dir.parent, tmp_path / "here")
    result = dualtrain.evaluate([home / "a", home / "b"], metrics="loss", save=home / "blend.json")
    home = home.rename(tmp_path / "there")
    content = json.loads((home / "blend.json").read_text())
    content |= {
        "method": "scores",
        "runs": [{"path": n, "weight": w, "ids": ids(home / n)} for n, w in (("a", 0.7), ("b", 0.3))],
    }
    assert content["temperature"] == result.temperature.value != 1
    (home / "edited.json").write_text(json.dumps(content))
    alone = [positive(dualtrain.predict(home / name, table_shards, tmp_path / "p.csv").path) for name in "ab"]
    for file, weights in (("blend.json", list(result.blend.weights.values())), ("edited.json", [0.7, 0.3])):
        if file == "edited.json" or result.blend.method == "scores":
            mean = np.dot(weights, alone)
            expected = 1 / (1 + (1 / mean - 1) ** (1 / content["temperature"]))
        scores = positive(dualtrain.predict(home / file, table_shards, tmp_path / "p.csv").path)
        assert dualtrain.load(home / file)([table_shards.parent / "images/0003.png"])[0, 1] == pytest.approx(
            scores[3], abs=1e-5
        )
    assert scores == pytest.approx(expected, abs=1e-5)
    with pytest.raises(dualtrain.UserError, match="samples of --input"):
        dualtrain.evaluate(home / "edited.json", table_shards)
    truth = [int(index % 3 == 2) for index in range(24)]
    for index, label in enumerate(truth):
        (tmp_path / f"new/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(tiny_pixels(300 + index)).save(tmp_path / f"new/{label}/{index:02d}.png")
    new = positive(dualtrain.predict(home / "edited.json", tmp_path / "new", tmp_path / "p.csv").path)
    figure = dualtrain.evaluate(home / "edited.json", tmp_path / "new").metrics["loss"].value
    assert figure == pytest.approx(log_loss(sorted(truth), new), abs=1e-5)
    shutil.rmtree(home / "a")
    shutil.copytree(home / "b", home / "a")
    with pytest.raises(dualtrain.UserError, match="another run than"):
        dualtrain.load(home / "edited.json")


def ids(run):
    return [json.loads(path.read_text())["id"] for path in sorted(run.glob("fold-*/run.json"))]


def test_runs_on_other_samples_are_refused_unless_they_get_one_input(runs, table_shards):
    folds = [runs[0].dir / "fold-0", runs[1].dir / "fold-1"]
    with pytest.raises(dualtrain.UserError, match=r"different validation samples.*share 0"):
        dualtrain.evaluate(folds)
    with pytest.raises(dualtrain.UserError, match="trained on 96 of the 96 samples"):
        dualtrain.evaluate(folds, table_shards)
    assert len(dualtrain.evaluate(folds, table_shards, include_trained=True).runs) == 2


@pytest.mark.parametrize("intruder", ["of another split", "a copy"])
def test_no_command_takes_folds_of_different_splits_for_one_run(runs, table_shards, tmp_path, intruder):
    run = shutil.copytree(runs[0].dir, tmp_path / "run")
    shutil.rmtree(run / "fold-1")
    if intruder == "a copy":
        shutil.copytree(run / "fold-0", run / "fold-1")
    else:
        dualtrain.train(tiny_recipe(table_shards, run / "fold-1", FOLDS | {"data.validation": {"folds": 3, "fold": 1}}))
    for command in (dualtrain.evaluate, dualtrain.load, partial(dualtrain.report, out=tmp_path / "report.html")):
        with pytest.raises(dualtrain.UserError, match=r"differ in data\.validation|hold out the same samples"):
            command(run)


def test_a_fold_of_the_same_split_may_come_from_another_run(runs, tmp_path):
    run = shutil.copytree(runs[0].dir, tmp_path / "run")
    shutil.copytree(runs[1].dir / "fold-1", run / "fold-1", dirs_exist_ok=True)
    assert sorted(dualtrain.evaluate(run).rows["id"].to_pylist()) == [row["image"] for row in ROWS]


def test_flips_score_each_fold_on_its_own_samples(runs, table_shards, tmp_path):
    rows = dualtrain.evaluate(runs[0].dir, flips="both").rows.to_pylist()
    scores = positive(dualtrain.predict(runs[0].dir / "fold-1", table_shards, tmp_path / "p.csv", flips="both").path)
    own = [row for row in rows if row["fold"] == 1]
    assert [row["score_1"] for row in own] == pytest.approx([scores[int(row["id"][:4])] for row in own], abs=1e-5)


def test_labels_of_other_data_are_read_in_the_runs_terms(runs, table_shards, tmp_path, capsys):
    images, run = table_shards.parent / "images", runs[0].dir / "fold-0"
    plain = dualtrain.evaluate(run, write_table(tmp_path / "t.csv", ROWS[1:]), images=images, group="image")
    worded = [{"image": row["image"], "red": ["No", "Yes"][row["is_red"]]} for row in ROWS]
    worded[0]["red"] = ""
    assert (
        dualtrain.evaluate(run, write_table(tmp_path / "t.csv", worded), images=images, label="red").metrics
        == plain.metrics
    )
    assert "1 of the 96 samples have no label" in capsys.readouterr().err
    with pytest.raises(dualtrain.UserError, match="holds 'blue', 'green', 'red', and the run knows only"):
        dualtrain.evaluate(run, table_shards, label="label")


def test_a_folder_of_class_folders_is_labelled_data(recipe, tiny_shards, tmp_path):
    run = dualtrain.train(recipe)
    for row in ROWS[64:80]:
        (tmp_path / "new" / row["label"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(tiny_shards.parent / "images" / row["image"], tmp_path / "new" / row["label"])
    assert dualtrain.evaluate(run.dir, tmp_path / "new").metrics["loss"].value == pytest.approx(
        run.metrics["loss"], abs=1e-5
    )


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("truth.parquet", lambda data: data[: len(data) // 2]),
        ("predictions.csv", lambda data: data.replace(b"score_blue,score_green", b"score_green,score_blue")),
    ],
)
def test_a_damaged_file_is_refused_and_train_rebuilds_it(recipe, name, damage):
    run = dualtrain.train(recipe)
    before = dualtrain.evaluate(run.dir).metrics
    (run.dir / name).write_bytes(damage((run.dir / name).read_bytes()))
    with pytest.raises(dualtrain.UserError, match="damaged"):
        dualtrain.evaluate(run.dir)
    dualtrain.train(recipe)
    assert dualtrain.evaluate(run.dir).metrics == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": "kappa"}, "--metrics: kappa does not suit"),
        ({"by": "sied"}, "side"),
        ({"image_size": "big"}, "--image-size"),
        ({"out": __file__}, "dualtrain did not write it"),
        ({"label": "x"}, "go with --input"),
        ({"out": "both", "save": "./both"}, "name one file"),
        ({"out": "rows.parquet"}, "written as CSV"),
        ({"group": "site", "table": "sites.csv"}, "all of one group"),
        ({"by": "site", "table": "others.csv"}, "^--table:"),
    ],
)
def test_bad_options_are_named(runs, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "sites.csv", [{"image": row["image"], "site": "north"} for row in ROWS])
    write_table(tmp_path / "others.csv", [{"image": "other.png", "site": "north"}])
    with pytest.raises(dualtrain.UserError, match=message):
        dualtrain.evaluate(runs[0].dir, **options)


def test_the_command_prints_each_part(runs, capsys):
    app(["evaluate", *(str(run.dir) for run in runs), "--by", "side"], standalone_mode=False)
    text = capsys.readouterr().out
    assert all(words in text for words in ("96 samples in 24 groups", "Less the best run", "The best blend", "\nL "))


def test_one_fold_keeps_its_number_and_groups_must_be_whole(runs, tmp_path):
    assert set(dualtrain.evaluate(runs[0].dir / "fold-1").rows["fold"].to_pylist()) == {1}
    with pytest.raises(dualtrain.UserError, match="no row, for 92 of the 96 samples"):
        dualtrain.evaluate(runs[0].dir, group="patient", table=write_table(tmp_path / "some.csv", ROWS[:4]))


def test_no_run_one_run_twice_and_too_many_slices_are_refused(runs, monkeypatch):
    with pytest.raises(dualtrain.UserError, match="at least one run"):
        dualtrain.evaluate([])
    with pytest.raises(dualtrain.UserError, match="named twice"):
        dualtrain.evaluate([runs[0].dir, runs[1].dir / ".." / "a"])
    monkeypatch.setattr("dualtrain.commands.evaluate.MAX_SLICES", 23)
    with pytest.raises(dualtrain.UserError, match="--by patient has 24 values, and the limit is 23"):
        dualtrain.evaluate(runs[0].dir, by="patient")


def test_a_blend_that_is_damaged_newer_or_without_its_runs_is_refused(runs, tmp_path):
    path = dualtrain.evaluate([run.dir for run in runs], save=tmp_path / "blend.json").blend_path
    with pytest.raises(dualtrain.UserError, match="evaluated on new data"):
        dualtrain.evaluate(path)
    content = json.loads(path.read_text())
    for change, message in [
        ({"format": "other"}, "nor a whole blend"),
        ({"temperature": 0}, "nor a whole blend"),
        ({"version": 2}, "newer dualtrain"),
        ({"runs": [each | {"path": "gone"} for each in content["runs"]]}, "needs its runs in their places"),
    ]:
        path.write_text(json.dumps(content | change))
        with pytest.raises(dualtrain.UserError, match=message):
            dualtrain.load(path)
