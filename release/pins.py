"""Write every package of each Docker image into docker/IMAGE.txt, at the tested version where there is one."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IMAGES = {"cuda": "eager", "tpu": "xla"}
"""Whose torch each takes, of the files in requirements/."""


def pins(torch_requirements: str) -> list[str]:
    tested = [f"--constraint=requirements/{name}.txt" for name in ("runtime", "dicom", "cloud")]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed", "--report=-"]
    command += [*tested, f"--constraint=requirements/{torch_requirements}.txt"]
    command += ["torch-xla"] * (torch_requirements == "xla")  # libtpu is pinned in the Dockerfile.
    command += [".[dicom,gcs,http,s3]", "setuptools>=77"]  # The image builds dualtrain with this setuptools.
    report = json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)
    packages = {each["metadata"]["name"].lower().replace("_", "-"): each["metadata"] for each in report["install"]}
    return [f"{name}=={packages[name]['version']}" for name in sorted(packages.keys() - {"dualtrain"})]


if __name__ == "__main__":
    if sys.version_info[:2] != (3, 11):
        sys.exit("The images have Python 3.11, and so must this run: set PYTHON.")
    for image, choice in IMAGES.items():
        lines = ["# Written by `make docker-pins`.", *pins(choice)]
        (ROOT / f"docker/{image}.txt").write_text("\n".join(lines) + "\n")
