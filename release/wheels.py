"""Collect dualtrain's wheel and all that it needs but torch, for this Python: wheels.py WHEEL[EXTRAS] FOLDER."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# The oldest that dualtrain accepts, so that the other packages suit whichever the notebook has.
LEFT_OUT = {"torch": "2.8.0", "torchvision": "0.23.0"}


def write_stand_in(folder: Path, name: str, version: str) -> Path:
    """An empty wheel. pip can't be told to skip a package, but follows no dependency of this one."""
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def collect(requirement: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        stand_ins = [write_stand_in(Path(scratch), name, version) for name, version in LEFT_OUT.items()]
        command = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", f"--dest={folder}"]
        try:
            subprocess.run([*command, requirement, *map(str, stand_ins)], check=True)
        finally:
            for stand_in in stand_ins:
                (folder / stand_in.name).unlink(missing_ok=True)


if __name__ == "__main__":
    collect(sys.argv[1], Path(sys.argv[2]))
