"""A folder in which runs are started, watched, disturbed and resumed.

Its processes are those whose working folder it is, so that orphans are found too.
"""

import json
import shutil
import time
from contextlib import suppress

import psutil
import pytest

import dualtrain
from tests.support import faults, layouts
from tests.support.forks import Fork
from tests.support.results import read_log
from tests.support.tiny import tiny_recipe, write_recipe

PATIENCE_SECONDS = 400
"""For what has no limit of its own, on a machine that is busy with other work."""
ENDLESS = {"model.name": "faulty_net", "train.epochs": 5000, "train.lr": 0.01, "run.checkpoint_every": "0.2s"}


def wait_until(condition, seconds=PATIENCE_SECONDS, explain=str):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s\n{explain()}"
        time.sleep(0.02)


def checkpoint_steps(run):
    return sorted(int(path.stem.removeprefix("step-")) for path in run.glob("checkpoints/step-*.safetensors"))


class Stage:
    def __init__(self, folder, shards):
        self.folder, self.run = folder, folder / "run"
        self.shards = shutil.copytree(shards, folder / "shards")
        self.commands, self._starts = [], 0

    def recipe(self, overrides=()):
        return tiny_recipe(self.shards, self.run, ENDLESS | dict(overrides))

    def begin_output(self):
        self._starts += 1
        self.log, self.commands = self.folder / f"output-{self._starts}", []
        self.log.touch()

    def start(self, layout, overrides=(), *, replicas=2, env=(), **injected):
        self.begin_output()
        path = write_recipe(self.folder / "recipe.yaml", self.recipe(overrides))
        options = {"entry": faults.__name__, "replicas": replicas, "env": {"FAULTS": json.dumps(injected), **dict(env)}}
        self.commands = layouts.start(layout, "train", path, apart=True, **self._place(), **options)

    def start_machines(self, *overrides):
        """One forked rank for each set of overrides."""
        self.begin_output()
        for rank, place in enumerate(layouts.rank_variables(len(overrides))):
            path = write_recipe(self.folder / f"recipe-{rank}.yaml", self.recipe(overrides[rank]))
            self.commands.append(Fork(faults.__name__, "train", path, env=place, **self._place()))

    def _place(self):
        return {"cwd": self.folder, "stdout": self.log, "stderr": self.log}

    @property
    def output(self):
        return self.log.read_text()

    def processes(self):
        found = psutil.process_iter(["cwd", "status"])
        return [p for p in found if p.info["cwd"] == str(self.folder) and p.info["status"] != psutil.STATUS_ZOMBIE]

    def logged_step(self):
        with suppress(OSError, ValueError, IndexError):
            return read_log(self.run)[-1]["step"]
        return 0

    def wait_for(self, condition):
        """While the run goes on."""

        def holds():
            assert all(command.poll() is None for command in self.commands), self.output
            return condition()

        wait_until(holds, explain=lambda: self.output)

    def wait_for_training(self):
        self.wait_for(lambda: self.logged_step() >= 3 and checkpoint_steps(self.run))

    def wait_for_end(self, seconds=PATIENCE_SECONDS):
        """Until no process is left. Returns the commands' exit statuses."""
        wait_until(
            lambda: None not in [command.poll() for command in self.commands] and not self.processes(),
            seconds,
            lambda: f"{[process.cmdline() for process in self.processes()]}\n{self.output}",
        )
        return [command.poll() for command in self.commands]

    def train_here(self, overrides=()):
        return dualtrain.train(self.recipe(overrides))


@pytest.fixture
def stage(tmp_path, tiny_shards):
    (tmp_path / "stage").mkdir()
    made = Stage(tmp_path / "stage", tiny_shards)
    yield made
    for process in made.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
