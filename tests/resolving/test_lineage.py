"""No held-out sample shares a patient or its content with anything that the weights were trained on."""

import csv
import shutil
from collections import namedtuple

import numpy as np
import pytest
from PIL import Image

import dualtrain
from dualtrain.resolving.resolver import resolve
from dualtrain.training.job import Job
from tests.support.results import read_table
from tests.support.scans import save_set

Photo = namedtuple("Photo", "name picture patient split")
TINY = {"model": {"name": "tiny_norm_net", "pretrained": False}, "hardware": {"backend": "cpu"}}
TINY |= {"train": {"epochs": 1, "batch_size": 4, "image_size": 8}, "run": {"report": False, "trackers": []}}


def pixels(picture):
    return np.random.default_rng(picture).integers(0, 256, (4, 4, 3), np.uint8).repeat(4, 0).repeat(4, 1)


def write(folder, photos, columns=()):
    """`columns` maps a table's headings to the fields of a photo."""
    (folder / "images").mkdir(parents=True)
    with (folder / "labels.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "label", *columns])
        for each in photos:
            Image.fromarray(pixels(each.picture)).save(folder / "images" / each.name)
            writer.writerow([each.name, "abc"[each.picture % 3], *(getattr(each, columns[name]) for name in columns)])
    return folder / "labels.csv"


def pack(folder, photos, columns=(), **options):
    return dualtrain.pack(write(folder, photos, columns), folder / "shards", workers=1, **options).path


def recipe_of(shards, run, keys=()):
    return dualtrain.load_recipe(TINY, {"data.path": shards, "run.dir": run} | dict(keys))


def validated(run):
    return {row["id"] for row in read_table(run / "predictions.csv")}


def drawn_photos(random, patients, first_picture):
    photos = []
    for patient in patients:
        for _ in range(random.integers(1, 4)):
            picture = first_picture + len(photos)
            if photos and random.random() < 0.08:
                picture = photos[random.integers(len(photos))].picture
            stated = ["train", "train", "train", "val", "test"][patient % 5 if random.random() < 0.95 else 0]
            photos.append(Photo(f"{first_picture + len(photos)}.png", picture, f"p{patient}", stated))
    return photos


@pytest.mark.parametrize("seed", range(6))
def test_by_default_no_stage_is_validated_on_what_any_was_trained_on(tmp_path, seed):
    random = np.random.default_rng(seed)
    photos, trained, keys = drawn_photos(random, range(30), 0), [], {}
    has_patients, has_split = seed % 3 > 0, seed % 2
    for stage in range(3):
        columns = {random.choice(["patient_id", "Subject", "PatientID"]): "patient"} if has_patients else {}
        columns |= {"split": "split"} if has_split else {}
        shards = pack(tmp_path / str(stage), photos, columns, size=[None, 12, 8][random.integers(3)])
        recipe = recipe_of(shards, tmp_path / f"run{stage}", keys)
        job, by_name = Job.of_data(recipe), {each.name: each for each in photos}
        trained += [by_name[name] for name in job.dataset.ids.take(job.labels.training).to_pylist()]
        run = dualtrain.train(recipe).dir
        held_out = [by_name[name] for name in validated(run)]
        assert len(held_out) >= 3 and len(job.labels.training) >= 20
        for field in ("picture", "patient")[: 1 + has_patients]:
            assert not {getattr(each, field) for each in held_out} & {getattr(each, field) for each in trained}
        if has_split:
            assert {each.split for each in held_out} == {"val"} and {each.split for each in trained} == {"train"}
        # The next stage has lost some photos, has others of old and new patients, and has all in another order.
        photos = [each for each in photos if random.random() < 0.9]
        photos += drawn_photos(random, range(25, 35 + 5 * stage), 1000 * (stage + 1))
        photos = [photos[place] for place in random.permutation(len(photos))]
        if random.random() < 0.5:
            photos = [each._replace(name=f"x{each.name}") for each in photos]
        keys = {"model.init_from": run / "model.safetensors" if random.random() < 0.3 else run}


PHOTOS = [Photo(f"{number}.png", number, f"p{number // 2}", "") for number in range(40)]
PATIENTS = {"patient_id": "patient"}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run whose data are gone, so that it has only its own record."""
    folder = tmp_path_factory.mktemp("first")
    run = dualtrain.train(recipe_of(pack(folder / "data", PHOTOS, PATIENTS), folder / "run")).dir
    shutil.rmtree(folder / "data")
    return run


def test_a_second_stage_keeps_the_folds_and_still_resumes_when_the_first_is_gone(first, tmp_path):
    parent = shutil.copytree(first, tmp_path / "parent")
    recipe = recipe_of(pack(tmp_path, PHOTOS[::-1], size=12), tmp_path / "run", {"model.init_from": parent})
    dualtrain.train(recipe, {"run.stop_at_step": 2})
    shutil.rmtree(parent)
    assert validated(dualtrain.train(recipe).dir) == validated(first)


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoints/*"])
def test_weights_that_were_copied_out_of_their_run_keep_its_split(first, tmp_path, name):
    copy = shutil.copy(max(first.glob(name)), tmp_path / "copy.safetensors")
    renamed = [each._replace(name=f"x{each.name}") for each in PHOTOS[::-1]]
    recipe = recipe_of(pack(tmp_path, renamed, size=12), tmp_path / "run", {"model.init_from": copy})
    with pytest.raises(dualtrain.UserError, match=r"copy\.safetensors was trained on"):
        dualtrain.train(recipe, {"data.validation.fold": 1})
    dualtrain.train(recipe, {"run.stop_at_step": 2})
    copy.unlink()
    assert validated(dualtrain.train(recipe).dir) == {f"x{each}" for each in validated(first)}


@pytest.mark.parametrize("split", [{"fold": 1}, {"folds": 3}, {"fold": "all"}, {"column": "label", "value": "a"}])
def test_another_split_than_the_parents_stops(first, tmp_path, split):
    keys = {"model.init_from": first, "data.validation": split}
    with pytest.raises(dualtrain.UserError, match="was trained on"):
        dualtrain.train(recipe_of(pack(tmp_path, PHOTOS), tmp_path / "run", keys))


def test_each_fold_of_a_second_stage_keeps_its_own(tmp_path):
    keys = {"data.validation": {"folds": 2, "fold": "all"}}
    one = dualtrain.train(recipe_of(pack(tmp_path / "a", PHOTOS), tmp_path / "one", keys)).dir
    more = [Photo("new.png", 99, "", ""), *PHOTOS[::-1]]
    two = dualtrain.train(recipe_of(pack(tmp_path / "b", more), tmp_path / "two", {"model.init_from": one})).dir
    assert all(validated(two / fold) - {"new.png"} == validated(one / fold) for fold in ("fold-0", "fold-1"))
    assert len(read_table(two / "predictions.csv")) == 41


NEW = [Photo(f"new{number}.png", 100 + number, f"q{number}", "") for number in range(6)]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("change", "columns", "counted"),
    [
        (lambda each: each._replace(name=f"renamed{each.name}"), {}, False),
        (lambda each: each._replace(name=each.name.replace("png", "jpg")), {}, False),
        (
            lambda each: each._replace(name=f"later{each.name}", picture=each.picture + 500),
            {"Patient": "patient"},
            False,
        ),
        (lambda each: each._replace(picture=each.picture + 500), {}, True),
    ],
    ids=["content", "id", "patient", "only the name"],
)
def test_evaluate_leaves_out_what_the_weights_have_seen(first, tmp_path, change, columns, counted, packed):
    seen = [change(each) for each in PHOTOS if each.name not in validated(first)][:6]
    source = (pack if packed else write)(tmp_path, seen + NEW, columns)
    expected = {each.name for each in NEW + seen * counted}
    assert set(dualtrain.evaluate(first, source, backend="cpu").rows["id"].to_pylist()) == expected


def test_the_training_data_are_scored_only_on_purpose(first, tmp_path):
    table = write(tmp_path, [each for each in PHOTOS if each.name not in validated(first)])
    with pytest.raises(dualtrain.UserError, match="--include-trained"):
        dualtrain.evaluate(first, table, backend="cpu")
    assert len(dualtrain.evaluate(first, table, include_trained=True, backend="cpu").rows) == 32


def test_a_probe_scores_only_the_features_of_unseen_samples(first, tmp_path):
    shards = pack(tmp_path, PHOTOS)
    features = dualtrain.embed(first, tmp_path / "features.parquet", input=shards, backend="cpu").path
    dualtrain.probe(recipe_of(shards, tmp_path / "unused"), features, tmp_path / "predictions.csv", model="linear")
    assert validated(tmp_path) == validated(first)


def test_images_of_one_colour_are_no_copies(tmp_path):
    images = [np.zeros((16, 16, 3), np.uint8) if number % 2 else pixels(number) for number in range(40)]
    shards = dualtrain.pack(save_set(tmp_path, images, label="aabb" * 10), tmp_path / "shards").path
    assert len(Job.of_data(recipe_of(shards, tmp_path / "run")).labels.validation) == 8


@pytest.mark.parametrize("container", ["shards", "tar"])
@pytest.mark.parametrize(("patient", "group"), [("Roe-{}", "dicom_patient"), ("Anonymous", "dicom_study")])
def test_a_dicoms_patient_is_a_group_and_is_stored_as_a_hash(tmp_path, container, patient, group):
    pydicom = pytest.importorskip("pydicom")
    for number in range(24):
        file = pydicom.Dataset()
        file.SOPClassUID, file.StudyInstanceUID = pydicom.uid.CTImageStorage, f"1.2.{1 + number // 2}"
        file.PatientID = patient.format(number // 4)
        file.set_pixel_data(pixels(number)[..., 0].copy(), "MONOCHROME2", 8)
        (folder := tmp_path / "scans" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        file.save_as(folder / f"{number}.dcm", enforce_file_format=True)
    if container == "tar":
        path = shutil.make_archive(tmp_path / "data", "tar", tmp_path / "scans")
    else:
        path = dualtrain.pack(tmp_path / "scans", tmp_path / "shards").path
    resolved = resolve(recipe_of(path, tmp_path / "run", {"hardware.cache_dir": tmp_path / "cache"}))
    assert resolved.recipe.data.validation.group == group
    cells = set(resolved.dataset.column(group).to_pylist())
    assert len(cells) == (6 if group == "dicom_patient" else 12) and not any("roe" in cell.lower() for cell in cells)


def test_a_patient_is_the_same_without_leading_zeros(tmp_path):
    photos = [Photo(f"{at}.png", at, f"{at // 2:03}" if at % 2 else str(at // 2), "") for at in range(40)]
    job = Job.of_data(recipe_of(pack(tmp_path, photos, PATIENTS), tmp_path / "run"))
    held_out = {int(str(job.resolved.dataset.ids[sample]).removesuffix(".png")) for sample in job.labels.validation}
    assert held_out and held_out == {at ^ 1 for at in held_out}


def test_a_second_stage_keeps_a_group_that_the_first_was_told_of(tmp_path):
    shards = pack(tmp_path, PHOTOS, {"farm": "patient"})
    one = dualtrain.train(recipe_of(shards, tmp_path / "one", {"data.validation.group": "farm"})).dir
    assert resolve(recipe_of(shards, tmp_path / "two", {"model.init_from": one})).recipe.data.validation.group == "farm"
