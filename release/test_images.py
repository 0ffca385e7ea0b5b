"""`make check-images`: build each Docker image with buildah, which needs no engine, and train inside it.

It needs root. docs/install.md lists the variables that it reads.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from release.environments import ROOT

# What the Dockerfiles need of the Python images. Only the CUDA image's base has a compiler.
BASE_PACKAGES = {"cuda": "python3-venv,python3-dev,g++", "tpu": "python3-venv,libpython3.11"}


def run(*command):
    variables = os.environ | {"BUILDAH_ISOLATION": "chroot"}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout.strip()


@dataclass
class Builder:
    """buildah with a store of its own, so that the machine's images stay as they are."""

    folder: Path

    def __call__(self, *arguments):
        store = ["--root", self.folder / "store", "--runroot", self.folder / "state", "--storage-driver", "vfs"]
        return run("buildah", *store, *arguments)

    def debian_base(self, packages):
        """Debian's Python 3.11 at /usr/local, where the Python images have theirs."""
        container = self("from", "scratch")
        root = self("mount", container)
        run("debootstrap", "--variant=minbase", f"--include=ca-certificates,{packages}", "bookworm", root)
        run("chroot", root, "/usr/bin/python3", "-m", "venv", "/usr/local")
        self("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", "--env", "LANG=C.UTF-8", container)
        return self("commit", "--quiet", "--rm", container, "debian-base")

    def container_of(self, image):
        options = shlex.split(os.environ.get("BUILD_OPTIONS", ""))
        if os.environ.get("DEBOOTSTRAP"):
            options += ["--pull-never", "--from", self.debian_base(BASE_PACKAGES[image])]
        if image == "tpu" and os.environ.get("WITHOUT_LIBTPU"):
            options += ["--build-arg", "LIBTPU="]
        self("build", *options, "--file", f"docker/{image}.Dockerfile", "--tag", f"dualtrain:{image}", ".")
        return self("from", "--pull-never", f"dualtrain:{image}")


@pytest.fixture
def buildah(tmp_path):
    yield Builder(tmp_path)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("image", ["cuda", "tpu"])
def test_a_user_without_root_trains_in_the_image(image, buildah):
    container = buildah.container_of(image)
    config = json.loads(buildah("inspect", container))["OCIv1"]["config"]

    def inside(*command, **variables):
        settings = [f"--env={name}={value}" for name, value in {"TPU_SKIP_MDS_QUERY": "1", **variables}.items()]
        print(output := buildah("run", *settings, container, "--", *command))
        return output

    assert inside("id", "-u") == "1000"
    inside("python", "-c", "import aiohttp, gcsfs, imagecodecs, pydicom, s3fs")
    inside(*config["Entrypoint"], *config["Cmd"])
    accuracy = inside(*config["Entrypoint"], "demo").partition("Validation accuracy: ")[2].split()[0]
    assert float(accuracy) > 0.8  # Chance is a third.
    inside("test", "-s", "dualtrain-demo/run/report.html")
    if image == "cuda":
        assert inside("python", "-c", "import torch; print(torch.version.cuda)").startswith("13.")
        assert inside("printenv", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES") == "all\ncompute,utility"
    else:
        (libtpu,) = re.findall(r"^ARG LIBTPU=(.*)", (ROOT / "docker/tpu.Dockerfile").read_text(), re.MULTILINE)
        needs = inside("python", "-c", "from importlib.metadata import requires; print(requires('torch-xla'))")
        assert f"'libtpu=={libtpu};" in needs
        rehearsal = ["dualtrain-demo/recipe.yaml", "hardware.backend=xla", "run.dir=rehearsal", "run.stop_at_step=2"]
        inside(*config["Entrypoint"], "train", *rehearsal, PJRT_DEVICE="CPU", CPU_NUM_DEVICES="2")
        assert inside("ls", "rehearsal/checkpoints")
