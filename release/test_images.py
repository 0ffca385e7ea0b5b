"""`make check-images`: each Dockerfile's COPY and pip steps in a clean environment, which takes no Docker."""

import os
import shutil
import sys

import pytest

from release.environments import ROOT, Environment


@pytest.mark.parametrize("image", ["cuda", "tpu"])
def test_the_install_steps_give_a_dualtrain_that_trains(image, tmp_path):
    steps = (ROOT / f"docker/{image}.Dockerfile").read_text().splitlines()
    assert any(step.startswith("FROM python:{}.{}.".format(*sys.version_info)) for step in steps), "Set PYTHON."
    environment = Environment.create(tmp_path)
    for step in steps:
        if step.startswith("COPY "):
            *sources, target = step.split()[1:]
            environment.run("cp", "-R", *(ROOT / source for source in sources), target)
        elif "libtpu==" in step and os.environ.get("WITHOUT_LIBTPU"):
            continue  # Some mirrors lack it, and only a TPU loads it.
        elif step.startswith("RUN pip "):
            environment.run("sh", "-c", step.removeprefix("RUN "))
    environment.run("rm", "-r", "dualtrain", "configs")
    environment.run("python", "-c", "import aiohttp, gcsfs, imagecodecs, pydicom, s3fs")
    environment.check_demo()
    if image == "tpu":
        needs = environment.run("python", "-c", "from importlib.metadata import requires as r; print(r('torch-xla'))")
        assert f"'{next(step for step in steps if 'libtpu==' in step).split()[-1]};" in needs
        rehearsal = ["dualtrain-demo/recipe.yaml", "run.dir=rehearsal", "run.stop_at_step=2"]
        environment.run(ROOT / "launch/tpu.sh", *rehearsal, PJRT_DEVICE="CPU", CPU_NUM_DEVICES="2")
        assert list(tmp_path.glob("rehearsal/checkpoints/*"))
    shutil.rmtree(tmp_path)
