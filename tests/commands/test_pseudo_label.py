from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from torch import nn

import dualtrain
from dualtrain.data.pseudo_labels import PseudoLabels
from dualtrain.tasks.encoding import WEIGHT
from dualtrain.training.job import Job
from tests.support.tables import write_table
from tests.support.tasks import TASKS
from tests.support.tiny import tiny_pixels, tiny_recipe

FOLDS = {"data.validation": {"folds": 2, "fold": "all"}}


def packed(folder, images, **columns):
    folder.mkdir()
    for number, pixels in enumerate(images):
        Image.fromarray(pixels).save(folder / f"{folder.name}{number}.png")
    rows = [
        {"image": f"{folder.name}{number}.png"} | {name: cells[number] for name, cells in columns.items()}
        for number in range(len(images))
    ]
    return dualtrain.pack(write_table(folder / "table.csv", rows), folder / "shards").path


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory):
    """Its stray label must not become a class. The first image is a copy of a labelled one."""
    images = [tiny_pixels(index) for index in (0, *range(200, 223))]
    return packed(tmp_path_factory.mktemp("pseudo") / "new", images, label=["test"] * 24)


@pytest.mark.slow
def test_random_labels_stay_at_chance_although_the_unlabelled_images_resemble_the_labelled_ones(tmp_path):
    @dualtrain.register("model")
    def memoriser(num_classes, pretrained):
        return nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, num_classes))

    random = np.random.default_rng(0)
    images = random.integers(256, size=(160, 16, 16, 3), dtype=np.uint8)
    shards = packed(tmp_path / "known", images, label=random.choice(["a", "b", "c", "d"], 160))
    keys = FOLDS | {"model.name": "memoriser", "augment": {"crop_scale": [1, 1], "flip": "none"}, "train.epochs": 4}
    first = dualtrain.train(tiny_recipe(shards, tmp_path / "first", keys))
    made = dualtrain.pseudo_label(first.dir, packed(tmp_path / "new", images ^ 1), tmp_path / "pseudo.yaml")
    second = dualtrain.train(made.recipe)
    assert second.dir == tmp_path / "first-pseudo" and max(each.metrics["accuracy"] for each in (first, second)) < 0.35
    assert len(dualtrain.evaluate([first.dir, second.dir]).runs) == 2
    with pytest.raises(dualtrain.UserError, match="would flatter"):
        dualtrain.train(made.recipe, {"data.validation.folds": 3, "run.dir": str(tmp_path / "other")})
    # The other fold's labels would have given the answers away.
    labels = PseudoLabels.read(str(made.labels))
    pairs = zip(labels.teachers, labels.teachers[::-1], strict=True)
    replace(labels, teachers=[replace(own, scores=other.scores) for own, other in pairs]).write(made.labels)
    assert dualtrain.train(made.recipe, {"run.dir": str(tmp_path / "leaking")}).metrics["accuracy"] > 0.8
    with pytest.raises(dualtrain.UserError, match="holds another run"):
        dualtrain.train(made.recipe)


@pytest.mark.parametrize(
    "keys",
    [
        {
            "data.where.split": ["train", "val"],
            "data.weight": "soft_red",
            "task.auxiliary": [{"label": "tags", "kind": "multilabel"}],
        },
        {"data.label": "is_warm", "task.kind": "binary"},
        *(pytest.param(TASKS[name], marks=pytest.mark.slow) for name in ("multilabel", "regression", "targets")),
    ],
    ids=["multiclass", "binary", "multilabel", "regression", "multitarget"],
)
def test_the_targets_are_the_runs_scores(table_shards, unlabelled, tmp_path, keys):
    first = dualtrain.train(tiny_recipe(table_shards, tmp_path / "first", keys | {"train.epochs": 1}))
    recipe = dualtrain.pseudo_label(first.dir, unlabelled, tmp_path / "pseudo.yaml").recipe
    labels, table = (
        Job.prepare(dualtrain.load_recipe(recipe)).labels,
        dualtrain.predict(first.dir, unlabelled).to_arrow(),
    )
    scores = np.stack([table[name] for name in table.column_names if name.startswith("score_")], 1)[1:]
    assert labels.training.tolist() == [*range(64), *range(97, 120)] and labels.validation.tolist() == [*range(64, 96)]
    targets = labels.targets["label"][97:]
    if labels.task.kind == "regression":
        targets = labels.task.scores([targets], [])
    assert targets == pytest.approx(scores[:, -targets.shape[1] :], rel=1e-5)
    if "task.auxiliary" in keys:
        assert np.isnan(labels.targets["auxiliary 1 label"][97:]).all() and (labels.targets[WEIGHT][97:] == 1).all()
    assert dualtrain.train(recipe).status == "finished"


def test_what_can_not_be_labelled_is_refused(table_shards, unlabelled, tmp_path):
    run = dualtrain.train(tiny_recipe(table_shards, tmp_path / "run", {"train.epochs": 1})).dir
    for input, out, cause in ((unlabelled.parent, "p.yaml", "no shards"), (unlabelled, "p.csv", "the recipe")):
        with pytest.raises(dualtrain.UserError, match=cause):
            dualtrain.pseudo_label(run, input, tmp_path / out)
    made = dualtrain.pseudo_label(run, unlabelled, tmp_path / "p.yaml")
    sources = [str(table_shards), {"path": str(table_shards), "pseudo_labels": str(made.labels)}]
    with pytest.raises(dualtrain.UserError, match="other images"):
        dualtrain.train(made.recipe, {"data.path": sources})
    made.labels.write_bytes(made.labels.read_bytes()[:-9])
    with pytest.raises(dualtrain.UserError, match="damaged"):
        dualtrain.train(made.recipe)
