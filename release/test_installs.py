"""`make check-installs`: each documented way to install. It needs the network, and `unshare` to lose it."""

import csv
import json
import shutil
import tarfile
import zipfile

import pytest

from release.environments import ROOT, Environment

WHEELS = ROOT / "dist/wheels"
PRETRAINED = {
    "data": {"path": "dualtrain-demo/shards", "validation": {"column": "split", "value": "val"}},
    "model": {"name": "resnet18.a1_in1k", "pretrained": True},
    "train": {"image_size": 32, "batch_size": 64, "epochs": 1, "warmup_epochs": 0},
    "run": {"dir": "pretrained"},
}


def built(pattern):
    (path,) = (ROOT / "dist").glob(pattern)
    return path


@pytest.fixture(scope="module")
def old_torch(tmp_path_factory):
    """Nothing but torch 2.8, as a notebook's image has it."""
    environment = Environment.create(tmp_path_factory.mktemp("torch"))
    environment.run("pip", "install", "torch==2.8.0", "torchvision==0.23.0")
    yield environment
    shutil.rmtree(environment.folder)


def beside(base, folder):
    environment = Environment.create(folder)
    (environment.packages / "base.pth").write_text(str(base.packages))
    return environment


def check_torch_is_kept(environment, base):
    shown = environment.run("python", "-c", "import torch, torchvision as v; print(torch.__file__, v.__file__)")
    assert shown.split() == [str(base.packages / name / "__init__.py") for name in ("torch", "torchvision")]


@pytest.fixture(scope="module")
def from_git(old_torch, tmp_path_factory):
    """The last commit, not the working tree."""
    environment = beside(old_torch, tmp_path_factory.mktemp("git"))
    environment.run("pip", "install", f"git+{ROOT.as_uri()}")
    environment.check_demo()
    yield environment
    shutil.rmtree(environment.folder)


def test_the_archives_hold_the_whole_package():
    modules = {str(path.relative_to(ROOT)) for path in (ROOT / "dualtrain").rglob("*.py")}
    configs = {f"dualtrain/configs/{path.name}" for path in (ROOT / "configs").iterdir()}
    wanted = modules | configs | {"dualtrain/py.typed", "dualtrain/reporting/report.html"}
    with zipfile.ZipFile(built("*.whl")) as wheel, tarfile.open(built("*.tar.gz")) as sdist:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
        assert any(name.endswith("/licenses/LICENSE") for name in wheel.namelist())
        assert {name.partition("/")[2] for name in sdist.getnames()} >= wanted | {"LICENSE", "launch/tpu.sh"}


def test_the_wheel_folder_has_the_codecs_and_no_torch():
    names = {path.name.partition("-")[0] for path in WHEELS.iterdir()}
    assert {"dualtrain", "pydicom", "imagecodecs", "timm"} <= names
    assert not [name for name in names if name.startswith(("torch", "nvidia", "triton"))]


def test_a_git_url_installs_beside_an_old_torch(from_git, old_torch):
    check_torch_is_kept(from_git, old_torch)
    from_git.run("dualtrain", "init", "melanoma")


def test_without_a_network_the_wheel_folder_predicts_from_a_moved_read_only_run(from_git, old_torch, tmp_path):
    (from_git.folder / "pretrained.yaml").write_text(json.dumps(PRETRAINED))
    from_git.run("dualtrain", "train", "pretrained.yaml")
    (tmp_path / "images").mkdir()
    for name in ("0000.png", "0001.png"):
        shutil.copy(from_git.folder / "dualtrain-demo/images" / name, tmp_path / "images")
    from_git.run("dualtrain", "predict", "pretrained", "--input", tmp_path / "images", "--out", tmp_path / "online.csv")
    shutil.move(from_git.folder / "pretrained", tmp_path / "moved run")
    shutil.rmtree(from_git.folder / "dualtrain-demo")

    notebook = beside(old_torch, tmp_path)
    script = """
        mount --bind -o ro "moved run" "moved run"
        env -i PATH="$PATH" PIP_CONFIG_FILE=/dev/null pip install --no-index --find-links "$0" 'dualtrain[dicom]'
        cp "$1"/pydicom/data/test_files/MR_small_jpeg_ls_lossless.dcm images/scan.dcm
        dualtrain predict "moved run" --input images --out offline.csv
    """
    offline = ["unshare", "--map-root-user", "--net", "--mount", "bash", "-ec", script, WHEELS, notebook.packages]
    notebook.run(*offline, HOME=str(tmp_path / "home"), HF_HOME=str(tmp_path / "home"))
    check_torch_is_kept(notebook, old_torch)
    before, after = (
        list(csv.reader((tmp_path / f"{name}line.csv").read_text().splitlines())) for name in ("on", "off")
    )
    assert after[:3] == before
    assert after[3][0].startswith("scan") and all(after[3])


def test_the_wheel_alone_brings_all_that_the_demo_needs(tmp_path):
    environment = Environment.create(tmp_path)
    environment.run("pip", "install", built("*.whl"))
    environment.check_demo()
    shutil.rmtree(tmp_path)
