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
from tests.support.forks import ForkServer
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
    def __init__(self, folder, shards, server):
        self.folder, self.run, self._server = folder, folder / "run", server
        self.shards = shutil.copytree(shards, folder / "shards")
        self.commands, self._starts = [], 0

    def recipe(self, overrides=()):
        return tiny_recipe(self.shards, self.run, ENDLESS | dict(overrides))

    def begin_output(self):
        self._starts += 1
        self.log, self.commands = self.folder / f"output-{self._starts}", []
        self.log.touch()

    def start(self, layout, overrides=(), *, replicas=2, env=(), **injected):
        """`single`, `ranks` and `xla` are forked; the ranks have no launcher, like those of two machines."""
        self.begin_output()
        variables = {"FAULTS": json.dumps(injected), **dict(env)}
        arguments = ["train", write_recipe(self.folder / "recipe.yaml", self.recipe(overrides))]
        if layout == "xla":
            arguments.append("hardware.backend=xla")
            variables |= {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(replicas)}
        if layout in ("single", "ranks", "xla"):
            places = rank_variables(replicas) if layout == "ranks" else [{}]
            self.commands = [self.fork(arguments, variables | place) for place in places]
            return
        with self.log.open("a") as output:
            options = {"cwd": self.folder, "stdout": output, "stderr": output, "env": variables}
            self.commands = [layouts.start(layout, *arguments, entry=faults.__name__, replicas=replicas, **options)]

    def start_machines(self, *overrides):
        """One forked rank for each set of overrides."""
        self.begin_output()
        for rank, place in enumerate(rank_variables(len(overrides))):
            path = write_recipe(self.folder / f"recipe-{rank}.yaml", self.recipe(overrides[rank]))
            self.commands.append(self.fork(["train", path], place))

    def fork(self, arguments, variables):
        return self._server().start(*arguments, cwd=self.folder, env=variables, output=self.log)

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


def rank_variables(ranks):
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(layouts.free_port())}
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"} for rank in range(ranks)]


@pytest.fixture(scope="session")
def fork_server():
    """A function that gives the server, which starts when it is first needed."""
    started = []

    def server():
        if not started:
            started.append(ForkServer())
        return started[0]

    yield server
    for each in started:
        each.close()


@pytest.fixture
def stage(tmp_path, tiny_shards, fork_server):
    (tmp_path / "stage").mkdir()
    made = Stage(tmp_path / "stage", tiny_shards, fork_server)
    yield made
    for process in made.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
