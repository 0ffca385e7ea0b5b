"""The runs of `doctor --full`. Each launch is a process of its own, so that a crash or a hang becomes a row."""

import json
import os
import platform
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from dualtrain.backends.presence import tpu_chips
from dualtrain.backends.processes.isolated import run_isolated
from dualtrain.backends.protocol import Backend, Traits
from dualtrain.backends.selection import backend_name, choose_launcher
from dualtrain.backends.xla.rehearsal import is_rehearsal
from dualtrain.commands.doctor.devices import ONE_CHIP, is_in_a_pod
from dualtrain.commands.doctor.findings import Finding
from dualtrain.commands.doctor.selftest import verdicts
from dualtrain.commands.doctor.selftest.workloads import SMALL_SIDE, Workloads
from dualtrain.commands.doctor.versions import installed
from dualtrain.console import say
from dualtrain.errors import RunError, UserError
from dualtrain.recipe.loading import load_recipe
from dualtrain.recipe.schema import Hardware, Recipe
from dualtrain.runs.folder import RunFolder
from dualtrain.system import slurm
from dualtrain.training.job import Job
from dualtrain.training.replica import run_replica

_SECONDS = 540


def run_selftest(hardware: Hardware, timeout: float) -> list[Finding]:
    if "LOCAL_RANK" in os.environ or slurm.rank_variables():
        raise UserError("doctor --full starts its own replicas: run it without accelerate or torchrun, as one task.")
    deadline, name, findings = time.monotonic() + _SECONDS, backend_name(hardware), list[Finding]()
    devices, variables = getattr(choose_launcher(hardware), "ranks", 1), dict[str, str]()
    if name == "xla" and is_rehearsal():
        devices = int(os.environ.get("CPU_NUM_DEVICES", 1))
    elif name == "xla":
        devices, variables = (1, ONE_CHIP) if is_in_a_pod(timeout) else (max(1, tpu_chips()), {})
    with tempfile.TemporaryDirectory(prefix="dualtrain-") as folder:
        accelerated = name == "cuda" or (name == "xla" and not is_rehearsal())
        proof = _SelfTest(Workloads(Path(folder), hardware, devices, accelerated), deadline, variables)
        for title, part in (("results", proof.results), ("memory and speed", proof.memory_and_speed)):
            say(f"Checking {title}.")
            try:
                findings += part()
            except (RunError, UserError) as error:
                findings.append(Finding(title, "error", f"A run failed: {str(error).strip().splitlines()[-1]}"))
    return findings


@dataclass(frozen=True)
class _Trained:
    summaries: list[dict[str, Any]]
    devices: str
    precision: str


def initial_weights(recipe: Recipe) -> dict[str, Tensor]:
    model = Job.prepare(recipe).phase_models[0].build(Traits("fp32"))
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


@dataclass(frozen=True)
class _SelfTest:
    workloads: Workloads
    deadline: float
    variables: dict[str, str]

    def results(self) -> Iterator[Finding]:
        small, folder = self.workloads.small, self.workloads.folder
        stopped = load_recipe(small("resumed"), {"run.stop_at_step": 3})
        trained = self._train(small("whole"), stopped, small("resumed"))
        packages = [name for name in ("dualtrain", "torch", "torch-xla", "libtpu", "timm") if installed(name)]
        versions = ", ".join(f"{name} {installed(name)}" for name in packages)
        yield Finding("machine", "ok", f"{trained.devices}; Python {platform.python_version()}, {versions}.")
        plain = {"backend": "cpu", "replicas": 1, "memory": "auto", "micro_batch": "auto", "compile": False}
        self._train(small("reference", **plain))
        yield verdicts.same_weights("agreement", "Against one CPU process", folder / "whole", folder / "reference")
        yield verdicts.equal_replicas(trained.summaries)
        yield verdicts.same_weights("resume", "Stopped in mid-epoch and resumed", folder / "resumed", folder / "whole")

    def memory_and_speed(self) -> Iterator[Finding]:
        workloads, large = self.workloads, self.workloads.large("large")
        # A device's peak may count all that a process has done, so the large run comes first.
        others = [workloads.large("idle", SMALL_SIDE)]
        if workloads.accelerated:
            others.append(workloads.small("usual", precision=workloads.hardware.precision))
        trained = self._train(large, *others)
        summary, of_small_images = trained.summaries[:2]
        (plan,) = json.loads(RunFolder(large.run.dir).plan_file.read_text())["stages"]
        yield verdicts.predicted_memory(
            plan["predicted_bytes"], summary["peak_device_bytes"], not workloads.accelerated
        )
        title = f"{large.model.name if workloads.accelerated else 'A small ResNet'} at {large.train.image_size[0]} px"
        yield verdicts.speed(f"{title} in {trained.precision}", summary, of_small_images)
        if workloads.accelerated and RunFolder(str(workloads.folder / "reference")).weights_file.exists():
            runs = workloads.folder / "usual", workloads.folder / "reference"
            yield verdicts.same_learning(
                f"{trained.precision} against fp32", *runs, initial_weights(others[1]), trained.precision
            )

    def _train(self, *recipes: Recipe) -> _Trained:
        """In turn, on the first one's hardware."""
        work, seconds = partial(_in_turn, list(map(Job.prepare, recipes))), round(self.deadline - time.monotonic())
        return run_isolated(choose_launcher(recipes[0].hardware), work, seconds, variables=self.variables)


def _in_turn(jobs: list[Job], backend: Backend) -> _Trained:
    summaries = [run_replica(job, None, backend) for job in jobs]
    return _Trained(summaries, f"{backend.replicas} x {backend.description}", backend.traits.precision)
