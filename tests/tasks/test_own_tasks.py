"""Users' tasks, through the guide's and the examples', from labels to predictions."""

import ast
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from scipy import ndimage

import dualtrain
from dualtrain.backends.protocol import Traits
from dualtrain.data.indexed import ORIGINAL_SIZE
from dualtrain.plugins import load_plugins
from dualtrain.tasks.objective import frozen_module
from dualtrain.training.job import Job
from tests.support.masks import pack_scenes
from tests.support.own_tasks import EXAMPLES, PLUGINS, guide_plugin, own_recipe, pack_pictures, picture
from tests.support.results import largest_difference, read_table, read_weights
from tests.support.tables import write_table

TINY = {"model.name": "tiny_norm_net", "train.image_size": 16}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return pack_pictures(tmp_path_factory.mktemp("pictures"))


def test_the_examples_import_only_public_names_and_their_recipes_are_valid(shards):
    for path in load_plugins(PLUGINS):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
        used = {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "dualtrain"}
        assert [name for name in modules if "dualtrain" in name] == ["dualtrain"] and used <= set(dualtrain.__all__)
        assert not any(node.attr[0] == "_" != node.attr[1] for node in nodes if isinstance(node, ast.Attribute))
        assert dualtrain.load_recipe(path.with_suffix(".yaml")).task.kind == path.stem


@pytest.mark.slow
def test_the_detector_learns_and_its_map50_is_pycocotools_of_what_predict_writes(shards, tmp_path):
    pytest.importorskip("pycocotools")
    from benchmarks.own_tasks import coco_map50

    keys = {"train.epochs": 14, "augment.flip": "both", "task.args.width": 16, "run.report": True}
    run = dualtrain.train(own_recipe("boxes", shards, tmp_path / "run", keys), plugins=PLUGINS)
    held_out = read_table(run.dir / "predictions.csv")
    truth = [picture(int(row["id"][:2]))[1] for row in held_out]
    assert run.metrics["map50"] > 0.7
    assert run.metrics["map50"] == pytest.approx(coco_map50(truth, [json.loads(row["prediction"]) for row in held_out]))
    interval = dualtrain.evaluate(run.dir).metrics["map50"]
    assert interval.low < interval.value == pytest.approx(run.metrics["map50"])
    assert "map50" in (run.dir / "report.html").read_text()
    # New files, at another size than any that it was trained on.
    (tmp_path / "new").mkdir()
    for index in range(101, 109):
        Image.fromarray(picture(index)[0]).resize((384, 288)).save(tmp_path / f"new/{index}.png")
    truth = [[[*(3 * np.array(box[:4])).tolist(), box[4]] for box in picture(index)[1]] for index in range(101, 109)]
    rows = read_table(dualtrain.predict(run.dir, tmp_path / "new", tmp_path / "found.csv", flips="both").path)
    found = [json.loads(row["prediction"]) for row in rows]
    assert coco_map50(truth, found) > 0.7
    assert dualtrain.load(run.dir, flips="both")(sorted((tmp_path / "new").iterdir())) == found
    truth[0] += [[1, 1, 9, 9, "red"]] * 3  # More boxes than any image had in training.
    rows = [{"image": f"new/{index}.png", "boxes": json.dumps(own)} for index, own in enumerate(truth, 101)]
    again = dualtrain.evaluate(run.dir, write_table(tmp_path / "new.csv", rows), flips="both").metrics["map50"]
    assert again.value == pytest.approx(coco_map50(truth, found))


@pytest.mark.slow
def test_the_guides_task_is_short_learns_in_folds_and_asks_for_its_plugin(shards, tmp_path, monkeypatch):
    (plugin := tmp_path / "keypoints.py").write_text(guide_plugin())
    assert len(guide_plugin().splitlines()) < 80
    keys = {
        "train.epochs": 6,
        "data.validation": {"folds": 2, "fold": "all"},
        "task.args.width": 8,
        "augment.rotate": 15,
    }
    run = dualtrain.train(own_recipe("keypoints", shards, tmp_path / "run", keys), plugins=plugin)
    assert run.metrics["pixel_error"] < 12  # The image's centre would be 37 px off.
    assert dualtrain.evaluate(run.dir).metrics["pixel_error"].value == pytest.approx(run.metrics["pixel_error"])
    pixels, _, points = picture(101)
    assert np.abs(np.subtract(dualtrain.load(run.dir)([pixels])[0], points)).max() < 12
    monkeypatch.setattr("dualtrain.plugins._ENTRIES", {})
    for command in (dualtrain.load, dualtrain.evaluate):
        with pytest.raises(dualtrain.UserError, match=r"no task keypoints.*--plugin"):
            command(run.dir)
    assert dualtrain.report(run.dir, tmp_path / "report.html").exists()


@pytest.fixture(scope="module")
def teacher(shards, tmp_path_factory):
    keys = TINY | {"data.validation": {"folds": 3, "fold": "all"}, "train.image_size": 24}
    return dualtrain.train(own_recipe("multiclass", shards, tmp_path_factory.mktemp("teacher") / "run", keys)).dir


def student(shards, teacher, run, keys=()):
    load_plugins(PLUGINS)
    return own_recipe("distillation", shards, run, TINY | {"task.args.teacher": str(teacher)} | dict(keys))


def test_a_student_learns_only_from_folds_that_never_saw_its_validation_samples(shards, teacher, tmp_path):
    for validation, folds in (({"folds": 3, "fold": 2}, [2]), (None, [0, 1, 2])):
        job = Job.of_data(student(shards, teacher, tmp_path, {"data.validation": validation}))
        assert [each.run for each in job.ancestors] == [str(teacher / f"fold-{number}") for number in folds]
    with pytest.raises(dualtrain.UserError, match="would flatter"):
        Job.of_data(student(shards, teacher / "fold-0", tmp_path, {"data.validation": {"folds": 3, "fold": 1}}))


def test_a_teachers_probabilities_are_those_that_it_predicts(shards, teacher, tmp_path):
    names = ["right", "none", "left"]
    task = Job.of_data(student(shards, teacher, tmp_path, {"data.validation": None, "task.classes": names})).labels.task
    pixels, model = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8), dualtrain.load(teacher)
    found = frozen_module(task, 0, True)(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
    assert np.allclose(found, model(list(pixels))[:, [model.classes.index(name) for name in names]], atol=1e-4)


@pytest.mark.slow
def test_a_student_is_a_plain_model_and_does_not_resume_under_another_teacher(shards, teacher, tmp_path):
    own = shutil.copytree(teacher / "fold-0", tmp_path / "teacher")
    recipe = student(shards, own, tmp_path / "run", {"data.validation": {"folds": 3}})
    run = dualtrain.train(recipe, plugins=PLUGINS)
    assert read_weights(run.dir).keys() == read_weights(own).keys()
    assert dualtrain.evaluate(run.dir).metrics["loss"].value == pytest.approx(run.metrics["loss"], abs=1e-5)
    shutil.rmtree(own)
    dualtrain.train(own_recipe("multiclass", shards, own, TINY | {"data.validation": {"folds": 3}}))
    with pytest.raises(dualtrain.UserError, match="teacher has other weights"):
        dualtrain.train(recipe, plugins=PLUGINS)


@pytest.mark.slow
def test_pretraining_needs_no_labels_and_starts_any_fold_without_its_plugin(shards, tmp_path, monkeypatch):
    bare = dualtrain.pack(shards.parent / "images", tmp_path / "bare").path
    keys = {"task.args.square": 8, "train.image_size": 32, "run.report": True}
    run = dualtrain.train(own_recipe("pretraining", bare, tmp_path / "run", keys), plugins=PLUGINS)
    losses = {row["id"]: row["prediction"] for row in dualtrain.predict(run.dir, bare).to_arrow().to_pylist()}
    held_out = [float(losses[row["id"]]) for row in read_table(run.dir / "predictions.csv")]
    assert np.mean(held_out) == pytest.approx(run.metrics["loss"], abs=1e-5)
    assert dualtrain.evaluate(run.dir).metrics["loss"].value == pytest.approx(run.metrics["loss"])
    monkeypatch.setattr("dualtrain.plugins._ENTRIES", {})
    keys = {
        "model.init_from": str(run.dir),
        "data.validation.fold": 3,
        "train.freeze": "backbone",
        "train.image_size": 32,
    }
    later = dualtrain.train(own_recipe("multiclass", shards, tmp_path / "later", keys))
    before, after = read_weights(run.dir), read_weights(later.dir)
    shared = {name: each for name, each in after.items() if name in before}
    assert len(shared) == len(after) - 2 and largest_difference(shared, {name: before[name] for name in shared}) == 0


PLAIN = """
import numpy as np
import dualtrain

@dualtrain.register("task")
class Count(dualtrain.Task):
    targets = {"count": dualtrain.Values(1), "mask": dualtrain.Masks()}

    def parse(self, cell):
        return {"count": len(cell)}

    def prepare(self, batch):
        return batch.images, {"area": batch.targets["mask"][:, 1:].mean((1, 2, 3))}

    def loss(self, outputs, targets):
        return (outputs[:, 1] - targets["area"]).square() + (outputs[:, 0] - targets["count"][:, 0]).square()

    def predict(self, outputs):
        return {"count": outputs[:, :1]}

    def worst(self, truth, predicted, scale=1):
        return scale * np.abs(predicted["count"] - truth["count"]).max()

    metrics = {"worst": dualtrain.Metric(worst, lower_is_better=True)}
"""


def test_a_task_may_have_values_masks_no_head_and_a_metric_of_the_whole_set(tmp_path):
    (plugin := tmp_path / "plain.py").write_text(PLAIN)
    keys = TINY | {"data.label": "mask", "train.epochs": 10, "train.lr": 0.3}
    keys |= {"task.metrics": [{"name": "worst", "args": {"scale": 2}}]}
    run = dualtrain.train(own_recipe("Count", pack_scenes(tmp_path), tmp_path / "run", keys), plugins=plugin)
    counts = np.array([json.loads(row["prediction"]) for row in read_table(run.dir / "predictions.csv")])
    assert run.metrics["worst"] == pytest.approx(2 * np.abs(counts - len("masks")).max()) and run.metrics["worst"] < 2
    assert dualtrain.evaluate(run.dir).metrics["worst"].low < run.metrics["worst"]


def test_a_task_is_planned_without_its_data(tmp_path):
    recipe = own_recipe("boxes", tmp_path / "not-packed", tmp_path, {"train.image_size": 256})
    plans = [dualtrain.plan(recipe, target="t4", classes=count, plugins=PLUGINS).plan.stages[0] for count in (2, 500)]
    assert plans[0].tensor_bytes < plans[1].tensor_bytes


def test_a_frozen_module_counts_in_the_memory_plan(shards, teacher, tmp_path):
    plans = [
        dualtrain.plan(student(shards, source, tmp_path, {"data.validation": None}), target="t4", plugins=PLUGINS)
        for source in (teacher / "fold-0", teacher)
    ]
    one = sum(each.nbytes for each in read_weights(teacher / "fold-0").values())
    assert plans[1].plan.stages[0].tensor_bytes - plans[0].plan.stages[0].tensor_bytes >= 2 * one


def boxes_read(shards, folder, first, others='[[10, 20, 30, 40, "a"]]'):
    load_plugins(PLUGINS)
    rows = [{"image": f"{index:02d}.png", "boxes": others if index else first} for index in range(60)]
    recipe = own_recipe("boxes", shards, folder, {"data.table": str(write_table(folder / "boxes.csv", rows))})
    labels = Job.of_data(recipe).labels
    return json.loads(labels.task.describe(labels.truth[:1])[0]), labels.targets["boxes"][0]


@pytest.mark.parametrize(
    ("cell", "meant"),
    [
        ('[[32, 24, 64, 48, "a"]]', 1),
        ("[(32.0, 24, 64, 48, 'a')]", 1),
        ('[32, 24, 64, 48, " a"]', 1),
        ('[[32, 24, 64, 48, "a"], [5, 5, 5, 5, "a"]]', 1),
        ('[[32,\xa024, 64, 48, "a"]]', 1),
        ("[]", 0),
        ("", 0),
    ],
)
def test_boxes_are_read_as_people_write_them_in_the_pixels_of_the_original(shards, tmp_path, cell, meant):
    boxes, target = boxes_read(shards, tmp_path, cell)
    assert boxes == [[32, 24, 64, 48, "a"]] * meant
    assert target.tolist() == [[0.25, 0.25, 0.5, 0.5, 0] if meant else [0, 0, 0, 0, -1]]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (['[[50, 50, 20, 20, "a"]]'], "00.png.*not a width and a height"),
        (['[[1, 2, 3, "a"]]'], "00.png.*corners as numbers"),
        (['[{"x": 1}]'], "00.png.*expected boxes as"),
        (["[[1, 2, 3, 4"], "00.png.*not JSON"),
        (['[[1, 2, 3, 4, "A"]]'], "Spell them alike"),
        (['[[0.1, 0.2, 0.3, 0.4, "a"]]'] * 2, "Give them in pixels"),
        (['[[100, 200, 300, 400, "a"]]'] * 2, "outside their images.*128 px wide"),
        (['[[10, 20, 100, 60, "a"]]'] * 2, "top left quarter.*xywh"),
        (["[]"] * 2, "nothing to learn"),
    ],
)
def test_boxes_that_cannot_be_meant_are_refused_with_the_cause(shards, tmp_path, cells, cause):
    with pytest.raises(dualtrain.UserError, match=cause):
        boxes_read(shards, tmp_path, *cells)


def test_boxes_may_be_declared_in_either_format():
    given, sizes = [[10, 20, 100, 60, "a"]], np.tile([128, 96], (20, 1))
    assert dualtrain.Boxes(format="xywh").array(given, ["a"]).tolist() == [[10, 20, 110, 80, 0]]
    dualtrain.Boxes(format="xyxy").check([dualtrain.Boxes().array(given, ["a"])] * 20, sizes)
    dualtrain.Boxes().check([np.array([[side, side, 128 - side, 96 - side, 0]]) for side in range(20)], sizes)


def test_marks_of_visibility_are_not_taken_for_coordinates():
    points = dualtrain.Points()
    assert points.array([[-1, -1], [-1, 5]], []).tolist() == [[0, 0, 0], [-1, 5, 1]]
    with pytest.raises(ValueError, match="COCO"):
        points.check([points.array([30, 40, 2, 0, 0, 0], [])], np.array([[128, 96]]))


def test_predicted_values_may_be_flat_but_not_transposed():
    assert dualtrain.Values().restored(torch.zeros(4, 6), (2, 3), None).shape == (4, 2, 3)
    with pytest.raises(ValueError, match=r"must be \[N, 2, 3\]"):
        dualtrain.Values().restored(torch.zeros(4, 3, 2), (2, 3), None)


def test_values_are_not_cropped_by_default_unless_the_task_allows_it():
    counting = type("Counting", (dualtrain.Task,), {"targets": {"count": dualtrain.Values()}})
    allowing = type("Allowing", (counting,), {"survives_cropping": True})
    assert not counting.survives_cropping and type("Derived", (allowing,), {}).survives_cropping


def test_inspect_draws_the_boxes_on_the_augmented_images(shards, tmp_path):
    recipe = own_recipe(
        "boxes", shards, tmp_path, {"augment.flip": "both", "train.batch_size": 2, "train.image_size": 128}
    )
    result = dualtrain.inspect(recipe, sheet=tmp_path / "sheet.png", plugins=PLUGINS)
    pixels = np.asarray(Image.open(tmp_path / "sheet.png").convert("RGB")).astype(int)
    drawn, red = (pixels == [0, 0xE0, 0x40]).all(2), pixels[..., 0] - pixels[..., 2] > 100
    assert "training/validation boxes" in result.notes[0] and not result.balance
    assert (
        red.sum() > 500 and (red & ~ndimage.binary_fill_holes(ndimage.binary_dilation(drawn))).sum() < 0.01 * red.sum()
    )


def test_shrunk_shards_that_do_not_record_the_original_sizes_are_refused(shards, tmp_path):
    assert set(ORIGINAL_SIZE) < set(pq.read_schema(shards / "index.parquet").names)
    dataset = Job.of_data(own_recipe("multiclass", shards, tmp_path)).dataset
    assert (dataset.original_sizes() == [96, 128]).all()
    dataset.sources[0].recorded_sizes = None
    with pytest.raises(dualtrain.UserError, match="Pack it again"):
        dataset.original_sizes()


LOSS, PREDICT = "return distances.sum(1) / visible.sum(1).clamp(min=1)", 'return {"points": outputs}'


@pytest.mark.parametrize(
    ("right", "wrong", "rule"),
    [
        (LOSS, "return distances.sum(1) / visible.sum()", "mixes the samples"),
        (LOSS, "return distances.mean()", "mixes the samples"),
        (LOSS, "return distances[visible > 0].sum()", "shape that depends on the data"),
        (LOSS, "return distances.sum(1) / max(1, visible.sum().item())", "reads a tensor's values"),
        (LOSS, "return distances.sum(1) if visible.any() else outputs[:, 0, 0]", "reads a tensor's values"),
        (LOSS, "return (distances * torch.ones(2)).sum(1)", "not on the model's device"),
        (LOSS, "return (distances * torch.rand_like(distances)).sum(1)", "batch.random"),
        (PREDICT, 'return {"points": outputs - outputs.amin(0)}', "mixes the samples"),
        (PREDICT, 'return {"points": torch.tensor(outputs.cpu().numpy())}', "reads a tensor's values"),
        ('predicted["points"]', 'predicted["point"]', "KeyError"),
    ],
)
def test_a_mistake_is_caught_before_step_1_with_its_line_and_the_rule(shards, tmp_path, right, wrong, rule):
    (plugin := tmp_path / "mine.py").write_text(code := guide_plugin().replace(right, wrong))
    line = code[: code.index(wrong)].count("\n") + 1
    with pytest.raises(dualtrain.UserError, match=f"mine.py, line {line},.*{rule}"):
        dualtrain.train(own_recipe("keypoints", shards, tmp_path / "run"), plugins=plugin)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("right", "wrong", "keys", "cause"),
    [
        (
            LOSS,
            "return distances.sum(1) / len(outputs)",
            {},
            "in loss depends on the other samples, or on their number",
        ),
        (LOSS, "return distances", {}, r"in loss: it must return one loss for each sample"),
        (PREDICT, 'return {"points": outputs[:, 0]}', {}, r"in predict: .*must be \[N, 2, 2\]"),
        (LOSS, "return distances.sum(1) / visible.sum(1)", {}, "in loss is not finite for a sample without any points"),
        (", lower_is_better=True", "", {}, "pixel_error is 0 for the truth itself"),
        ("Points()}", "Points(mirrored=[1, 0, 2])}", {}, "there are 2 points"),
        ('targets = {"points"', 'targets = {"size"', {}, "needs another name"),
        ('targets = {"points"', 'targets = {"mask"', {}, "may be named `mask`"),
        ("Points()}", "Points}", {}, "must be an instance"),
        ("    metrics = ", "    other = ", {}, "needs `metrics`"),
        ("", "", {"task.args.widht": 8}, "Did you mean.*width"),
        ("", "", {"task.args.width": "wide"}, "width"),
        ("", "", {"augment.cutmix": 1}, "would not move"),
        ("", "", {"train.label_smoothing": 0.1}, "does not apply"),
    ],
)
def test_a_task_or_a_recipe_that_contradicts_the_protocol_is_refused(shards, tmp_path, right, wrong, keys, cause):
    (plugin := tmp_path / "mine.py").write_text(guide_plugin().replace(right, wrong))
    with pytest.raises(dualtrain.UserError, match=cause):
        dualtrain.train(own_recipe("keypoints", shards, tmp_path / "run", keys), plugins=plugin)


@pytest.mark.parametrize("name", ["test_convnext", "test_vit"])
@pytest.mark.parametrize("kind", ["boxes", "pretraining"])
def test_the_examples_take_other_backbones(shards, tmp_path, kind, name):
    load_plugins(EXAMPLES / f"{kind}.py")
    keys = {"model.name": name, "train.image_size": [48, 80]}
    model = Job.prepare(own_recipe(kind, shards, tmp_path, keys)).phase_models[0].build(Traits("fp32"))
    assert model.task_decoder.wanted[-1] == len(model.feature_info) - 1
