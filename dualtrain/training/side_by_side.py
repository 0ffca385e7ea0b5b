"""Several runs at once, each on a device of its own, where that is faster than one after another on all devices."""

import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dualtrain.backends.eager.launcher import EagerLauncher
from dualtrain.backends.processes.lane import Lane
from dualtrain.backends.processes.launcher import ProcessLauncher
from dualtrain.backends.processes.signals import stop_requests
from dualtrain.backends.protocol import Backend, Launcher, Target
from dualtrain.console import say
from dualtrain.errors import RunError, UserError
from dualtrain.planning.plan import PhasePlan
from dualtrain.planning.planner import choose_phases, whole_plan
from dualtrain.plugin_guard import with_plugins
from dualtrain.recipe.schema import Hardware
from dualtrain.reporting.display import Board
from dualtrain.runs.extending import is_shorter
from dualtrain.runs.reading import readable
from dualtrain.system.heap import release_memory
from dualtrain.system.host_budget import host_budget_bytes
from dualtrain.training.job import Job
from dualtrain.training.replica import run_replica
from dualtrain.training.restarting import launch_until_it_fits
from dualtrain.training.stopping import ENDS_THE_COMMAND

Summary = dict[str, Any]
Outcome = Summary | UserError | RunError
_SHARED_EFFICIENCY = 0.8
"""The share of its own speed that a device is assumed to keep when it trains one run together with others."""
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class PendingRun:
    """One run or fold, with all that training it takes."""

    title: str
    job: Job
    launcher: Launcher
    """For all devices together."""
    plugins: tuple[Path, ...]
    started: float
    deadline: float | None

    def train(self, launcher: Launcher, work: Callable[..., Any]) -> Any:
        replica = partial(with_plugins, self.plugins, partial(work, self.job, self.deadline))
        return launch_until_it_fits(launcher, replica, [self.job], self.started)


def devices_to_share(launcher: Launcher, hardware: Hardware) -> int:
    """The devices that runs could take one each. Ranks that srun or torchrun has started, and XLA's, stay together."""
    is_ours = isinstance(launcher, ProcessLauncher) and isinstance(launcher.inner, EagerLauncher)
    return getattr(launcher, "ranks", 1) if is_ours and hardware.side_by_side is not False else 1


def count_alone(runs: int, devices: int) -> int:
    """How many runs are best given one device each. The rest would leave too many devices idle, and take them all."""
    rest = runs % devices
    return runs if rest >= _SHARED_EFFICIENCY * devices else runs - rest


class SideBySide:
    """Trains runs, and notes how each ended in `outcomes`, by its folder. A run that never began has no entry."""

    def __init__(self, runs: list[PendingRun]) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self.stop_reason: str | None = None
        self._devices = min((devices_to_share(run.launcher, run.job.recipe.hardware) for run in runs), default=1)
        self._order = [run.job.recipe.run.dir for run in runs]
        finished = [self._devices > 1 and _is_finished(run.job) for run in runs]
        left = [run for run, done in zip(runs, finished, strict=True) if not done]
        bound = [self._must_be_alone(run.job) for run in left]
        count = len(left) if any(bound) else count_alone(len(left), self._devices)
        # Each comes with the devices that it may ask for in place of its one. A finished run only checks its files.
        self._alone = deque((run, 1) for run, done in zip(runs, finished, strict=True) if done)
        self._alone += [(run, 1 if must else self._devices) for run, must in zip(left[:count], bound, strict=False)]
        self._together, self._lanes = left[count:], min(self._devices, count)
        self._rounds = math.ceil(count / self._devices)

    @property
    def is_worthwhile(self) -> bool:
        return self._devices > 1 and self._lanes > 0

    def train(self) -> None:
        say(f"Training {len(self._order)} runs, {self._lanes} at a time, each on a device of its own.")
        release_memory()
        self._train_alone()
        for run in sorted(self._together, key=lambda each: self._order.index(each.job.recipe.run.dir)):
            if self.stop_reason is None:
                say(f"{run.title}, on all {self._devices} devices:")
                self._attempt(run, partial(run.train, run.launcher, run_replica), say)

    def _must_be_alone(self, job: Job) -> bool:
        try:
            for phase_model in job.phase_models:
                phase_model.layout(self._devices).micro_batches(job.recipe.hardware.micro_batch)
        except UserError:
            return True  # Its batch can't be shared by these devices.
        return job.recipe.hardware.side_by_side is True

    def _train_alone(self) -> None:
        on_gpu, board = _one_device(self._alone[0][0].launcher).kind == "cuda", Board(len(self._order))
        with stop_requests() as stop, board.shown(), ExitStack() as stack:
            lanes = [stack.enter_context(closing(Lane(at, self._lanes, on_gpu))) for at in range(self._lanes)]
            pool = stack.enter_context(ThreadPoolExecutor(len(lanes), "dualtrain-lane"))
            drivers = [pool.submit(self._drive, lane, board, stop) for lane in lanes]
            try:
                while wait(drivers, _POLL_SECONDS).not_done:
                    if stop.is_set() or self.stop_reason == "signal":
                        for lane in lanes:
                            lane.ask_to_stop()
            except BaseException:
                stop.set()
                for lane in lanes:
                    lane.kill()
                raise
        for driver in drivers:
            driver.result()
        if stop.is_set() and (self._alone or self._together):
            self.stop_reason = self.stop_reason or "signal"

    def _drive(self, lane: Lane, board: Board, stop: threading.Event) -> None:
        """Give a lane one run after another."""
        while self.stop_reason is None and not stop.is_set():
            try:
                run, devices = self._alone.popleft()
            except IndexError:
                break
            work = partial(run.train, _one_device(run.launcher), partial(_train_if_it_suits, devices, self._rounds))
            with board.showing(run.title) as hear:
                self._attempt(run, partial(lane.call, work, hear), hear)
            outcome = self.outcomes.get(run.job.recipe.run.dir)
            if isinstance(outcome, dict) and outcome["status"] == "finished":
                board.count_finished()
        lane.close()

    def _attempt(self, run: PendingRun, train: Callable[[], Summary | None], speak: Callable[[str], None]) -> None:
        try:
            summary = train()
        except (UserError, RunError) as error:
            speak(f"Failed, and the other runs go on: {error}")
            self.outcomes[run.job.recipe.run.dir] = error
            return
        if summary is None:
            speak("It does not fit one device, or is slower there. It will get all devices afterwards.")
            self._together.append(run)
            return
        self.outcomes[run.job.recipe.run.dir] = summary
        if summary["stop_reason"] in ENDS_THE_COMMAND:
            self.stop_reason = self.stop_reason or summary["stop_reason"]


def _one_device(launcher: Launcher) -> EagerLauncher:
    assert isinstance(launcher, ProcessLauncher) and isinstance(launcher.inner, EagerLauncher)
    return launcher.inner


def _is_finished(job: Job) -> bool:
    folder = readable(job.recipe.run.dir, lambda each: [each.summary_file])
    return folder.finished_summary() is not None and not is_shorter(folder, job.recipe)


def _train_if_it_suits(devices: int, runs: int, job: Job, deadline: float | None, backend: Backend) -> Summary | None:
    """In a lane, which alone knows its device. None if the run is better given all the `devices`."""
    release_memory()  # Of the run before.
    if devices > 1 and not suits_one_device(job, backend.target(), devices):
        return None
    return run_replica(job, deadline, backend, runs)


def suits_one_device(job: Job, target: Target, devices: int) -> bool:
    """Whether it fits there and in its share of the host, with less recomputation than sharing the devices costs."""
    try:
        alone = choose_phases(job.phase_models, target)
    except UserError:
        return False
    if whole_plan(job.phase_models, target, alone).host_bytes > host_budget_bytes(job.recipe.hardware):
        return False
    if _SHARED_EFFICIENCY * _work(alone) <= 1:
        return True
    shared = choose_phases(job.phase_models, replace(target, replicas=devices))
    return _SHARED_EFFICIENCY * _work(alone) <= _work(shared)


def _work(plans: list[PhasePlan]) -> float:
    """For each sample, as a multiple of the work without recomputation."""
    return 1 + max(plan.extra_compute for plan in plans)
