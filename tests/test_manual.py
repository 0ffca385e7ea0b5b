"""The manual's commands, as they are written, on small files with the names that it uses."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import yaml
from PIL import Image

import dualtrain
from dualtrain.cli.main import app
from dualtrain.recipe.schema import Recipe
from tests.support.dicoms import write as write_dicom
from tests.support.dicoms import write_series
from tests.support.layouts import ROOT
from tests.support.masks import LEAF_COLOURS, write_scenes
from tests.support.own_tasks import guide_plugin
from tests.support.scans import mammogram, save_table

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
SET_UP = ("make demo", "make test", "source .venv/bin/activate")
SMALL = {
    "model": {"name": "resnet18", "pretrained": False, "args": {"layers": [1, 1, 1, 1], "channels": [8] * 4}},
    "train": {"image_size": 32, "batch_size": 4, "epochs": 2},
}
IMAGES = 20


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    return [line for line in lines if line and "# needs " not in line and not line.startswith(("#", *SET_UP))]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    names, patients = [f"{index}.png" for index in range(IMAGES)], [index // 2 for index in range(IMAGES)]
    for index, name in enumerate(names):
        pixels = mammogram(index, 60, 48)[0]
        for place in ("images", "new-images", f"photos/{index % 2}"):
            (folder / place).mkdir(parents=True, exist_ok=True)
            Image.fromarray((pixels // 16).astype(np.uint8)).save(folder / place / name)
        (folder / "masks").mkdir(exist_ok=True)
        Image.fromarray(pixels > pixels.mean()).save(folder / "masks" / name)
        write_dicom(folder / f"{patients[index]}/{index}.dcm", pixels)
    box = {name: [value] * IMAGES for name, value in {"x0": 2, "y0": 4, "x1": 30, "y1": 40}.items()}
    labels = [index % 2 for index in range(IMAGES)]
    for name in ("labels.csv", "train.csv"):
        save_table(folder / name, image=names, label=labels, patient_id=patients, **box)
    save_table(folder / "folds.csv", image=names, fold=[patient % 2 for patient in patients])
    save_table(folder / "test.csv", patient_id=patients, image_id=list(range(IMAGES)), label=labels)
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(folder / "test.csv"), folder / "train.parquet")
    (folder / "mine.py").write_text(blocks(ROOT / "docs/plugins.md", "python")[0])
    write_scenes(folder / "leaves", 10, lambda mask: Image.fromarray(LEAF_COLOURS[mask]))
    shutil.copytree(folder / "leaves/images", folder / "new-leaves")
    (folder / "keypoints.py").write_text(guide_plugin())
    save_table(folder / "points.csv", image=names, points=["[[10, 20], [30, 40]]"] * IMAGES)
    own = yaml.safe_load(blocks(ROOT / "docs/own-task.md", "yaml")[0])
    (folder / "keypoints.yaml").write_text(yaml.safe_dump(own | SMALL))
    (folder / "configs").mkdir()
    for name in ("starter", "probe"):
        recipe = yaml.safe_load((ROOT / f"configs/{name}.yaml").read_text())
        recipe |= SMALL | {"data": recipe["data"] | {"path": "shards/mine", "label": "label"}}
        (folder / f"configs/{name}.yaml").write_text(yaml.safe_dump(recipe))
    shutil.copy(folder / "configs/starter.yaml", folder / "recipe.yaml")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_each_command_works_or_says_what_it_needs(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.setattr("dualtrain.commands.demo._SIDE", 32)
    text = "\n".join(commands(page))
    if page.name != "README.md":  # The other pages go on from its shards and run.
        dualtrain.pack("labels.csv", "shards/mine")
    if "shards/unlabelled" in text:
        for index in range(4):
            Path("unlabelled").mkdir(exist_ok=True)
            Image.fromarray((mammogram(99 + index, 60, 48)[0] // 16).astype(np.uint8)).save(
                f"unlabelled/new-{index}.png"
            )
        dualtrain.pack("unlabelled", "shards/unlabelled")
    for run in set(re.findall(r" (runs/(?:mine|small|breasts))", text)):
        if page.name != "README.md":
            dualtrain.train("recipe.yaml", {"run.dir": run})
    if "slices.csv" in text:
        write_series(Path("slices.csv"), Path("scans"), 10)
        write_series(Path("new.csv"), Path("new-scans"), 1)
    if "model.name=" in text:
        recipe = yaml.safe_load(Path("recipe.yaml").read_text())
        del recipe["model"]["args"]
        Path("configs/starter.yaml").write_text(yaml.safe_dump(recipe))
    for line in commands(page):
        program, *arguments = shlex.split(line, comments=True)
        assert program == "dualtrain", f"Mark with '# needs ...' what this test can't run: {line}"
        if arguments[0] == "train" and arguments[1] in ("lesions.yaml", "coffee.yaml"):
            pytest.importorskip("segmentation_models_pytorch")
            arguments += ["model.name=test_resnet", "model.pretrained=false", "train.epochs=1"]
        if arguments == ["train", "scans.yaml"]:
            written, shown = (yaml.safe_load(each) for each in (Path("scans.yaml").read_text(), *blocks(page, "yaml")))
            assert all(written[name].keys() >= keys.keys() for name, keys in shown.items())
            arguments += ["model.name=tiny_norm_net", "model.pretrained=false", "train.epochs=1", "run.report=false"]
        assert not app(arguments, standalone_mode=False), line


@pytest.mark.slow
def test_the_tutorial_works_from_start_to_end_with_a_small_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("vignette.py").write_text(blocks(TUTORIAL, "python")[0])
    small = ["model.name=test_resnet", "model.pretrained=false", "train.image_size=32", "train.batch_size=4"]
    for line in commands(TUTORIAL):
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            runpy.run_path(str(ROOT / arguments[0]))["write_photos"](Path(arguments[1]), 10, 64)
        else:
            assert not app(arguments + small * (arguments[0] in ("train", "plan")), standalone_mode=False), line
    assert Path("predictions.csv").read_text().startswith(blocks(TUTORIAL, "csv")[0].splitlines()[0])


def test_the_python_page_names_all_that_is_public():
    text = (ROOT / "docs/python.md").read_text()
    assert [name for name in dualtrain.__all__ if f"`{name}" not in text and f"dualtrain.{name}" not in text] == []


def test_the_python_reference_has_all_that_is_public():
    listed = re.findall(r"^::: dualtrain\.(\w+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == dualtrain.__all__


def test_no_command_hides_in_an_indented_block():
    indented = re.compile(r"\n\n {4}(dualtrain|make|pip|torchrun|accelerate|launch/|docker)")
    assert [page.name for page in PAGES if indented.search(page.read_text())] == []


def test_the_keys_that_replace_timms_flags_exist():
    keys = re.findall(r"`(data|model|train|augment|hardware)\.(\w+)`", (ROOT / "docs/timm.md").read_text())
    assert len(keys) > 20
    assert [key for key in keys if key[1] not in Recipe.model_fields[key[0]].annotation.model_fields] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
