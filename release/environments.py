"""Fresh environments outside the checkout, and commands in them."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Environment:
    folder: Path

    @classmethod
    def create(cls, folder: Path) -> "Environment":
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        return cls(folder)

    @property
    def packages(self) -> Path:
        (packages,) = self.folder.glob("venv/lib/python*/site-packages")
        return packages

    def run(self, *command: str | Path, **settings: str) -> str:
        """On the CPU, in `folder`, with no other way to the checkout than the command's words."""
        variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PJRT_DEVICE")}
        variables |= {"PATH": f"{self.folder}/venv/bin:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
        variables |= {"TPU_SKIP_MDS_QUERY": "1", **settings}
        result = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, f"{command}\n{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
        return result.stdout

    def check_demo(self) -> None:
        accuracy = self.run("dualtrain", "demo").partition("Validation accuracy: ")[2].split()[0]
        assert float(accuracy) > 0.8  # Chance is a third.
        assert (self.folder / "dualtrain-demo/run/report.html").exists()
