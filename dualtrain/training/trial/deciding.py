"""The device's own verdict on each speed-up, which must agree with the plain pass, fit, and be faster."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from dualtrain.backends.processes.isolated import run_isolated
from dualtrain.backends.protocol import Backend, Target
from dualtrain.console import say, warn
from dualtrain.errors import RunError, UserError, one_line
from dualtrain.loading.batch import Batch
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.plan import PhasePlan
from dualtrain.planning.plan_cache import PlanCache, own_functions, versions
from dualtrain.planning.planner import budget_bytes
from dualtrain.planning.speedups import COMPILE, GRAPH, SPEEDUPS, Speedup, obstacle, with_hardware
from dualtrain.plugin_guard import with_plugins
from dualtrain.plugins import loaded_plugins
from dualtrain.system.heap import release_memory
from dualtrain.training.trial.attempt import Attempt, Measurement

REPAYS_A_TRIAL_SECONDS = 20 * 60
REPAYS_A_VERDICT_SECONDS = 3 * 60
"""Of plain passes. Compiled code takes a while to load even when it is cached."""
COMPILING_SECONDS, OTHER_SECONDS = 15 * 60, 5 * 60
"""After these an attempt counts as hung."""
_DIFFERS = "it differs from the plain pass"
_FASTER, _NO_FASTER = 0.97, "it is no faster"
_SLOWEST_BYTES_PER_SECOND, _SLOWEST_LAUNCHES_SECONDS = 100e9, 0.1


class _Stopped(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    """Tries each speed-up on the device. It runs on the replica that writes."""

    backend: Backend
    target: Target
    weights: Callable[[], dict[str, Tensor]]
    deadline: float | None
    should_stop: Callable[[], bool]

    def decide(
        self, phase_model: PhaseModel, plan: PhasePlan, passes: int, batches: Callable[[], list[Batch]]
    ) -> PhasePlan:
        """The plan for a phase that has so many `passes` ahead of it. `batches` gives its first ones."""
        setting = phase_model.recipe.hardware.trial
        speedups = self._speedups(phase_model, plan.micro_batch)
        undecided = any(speedup.setting(phase_model) == "auto" for speedup in speedups) and self.target.traits.gpu
        if plan.trial or not passes or not (bool(speedups) if setting is True else setting == "auto" and undecided):
            return plan

        def repays(pass_seconds: float, cost: float) -> bool:
            return setting is True or min(passes * pass_seconds, self._seconds_left()) >= cost

        cache = PlanCache("trials", phase_model, self.target, budget_bytes(phase_model.recipe.hardware, self.target))
        known = cache.read()
        if known and known.trial:
            if known.trial["ways"] and not repays(known.trial["plain_seconds"], REPAYS_A_VERDICT_SECONDS):
                return plan
            if known.trial["ways"]:
                dropped = [speedup.title for speedup in speedups if not getattr(known, speedup.field)]
                without = f", which dropped {' and '.join(dropped)}" if dropped else ""
                say(f"Reusing an earlier trial's verdict{without}. Delete {cache.folder()} to try again.")
                return known
            slowest = known.trial["plain_seconds"]
        else:
            slowest = _SLOWEST_LAUNCHES_SECONDS + plan.pass_work / _SLOWEST_BYTES_PER_SECOND
        if not repays(slowest, REPAYS_A_TRIAL_SECONDS):
            return plan
        height, width = phase_model.recipe.train.image_size
        say(f"Trying speed-ups at {height}x{width} px. That takes minutes, and later runs reuse the verdict.")
        release_memory()
        self.backend.limit_memory(self.target.capacity_bytes)  # Hands back what an earlier run has left cached.
        off = dict.fromkeys([speedup.key for speedup in SPEEDUPS], False)
        attempt = Attempt(
            with_hardware(phase_model, micro_batch=plan.micro_batch, **off),
            self.target,
            self.weights(),
            batches(),
            is_plain=True,
        )
        try:
            plain = self._run(attempt, OTHER_SECONDS)
            speedups = speedups if repays(plain.seconds, REPAYS_A_TRIAL_SECONDS) else []
            decided = self._compare(phase_model, plan, speedups, replace(attempt, is_plain=False), plain)
        except _Stopped:
            return plan
        except (UserError, RunError) as error:
            warn(f"Going on without a trial, since its plain pass failed: {one_line(error)}")
            return plan
        cache.write(decided)
        if not speedups:
            say("The run is too short to repay them.")
        return decided if speedups else plan

    def _speedups(self, phase_model: PhaseModel, micro_batch: int) -> list[Speedup]:
        """Those that the recipe demands come first, since the others must work beside them."""
        speedups = [
            speedup
            for speedup in SPEEDUPS
            if speedup.setting(phase_model) and not obstacle(speedup, phase_model, self.target, micro_batch)
        ]
        if GRAPH in speedups and GRAPH.setting(phase_model) == "auto" and own_functions(phase_model.recipe):
            speedups.remove(GRAPH)  # A plugin may read a Python value that changes only after the trial.
        return sorted(speedups, key=lambda speedup: speedup.setting(phase_model) == "auto")

    def _compare(
        self, phase_model: PhaseModel, plan: PhasePlan, speedups: list[Speedup], best: Attempt, plain: Measurement
    ) -> PhasePlan:
        """Each speed-up is tried on top of those taken before it."""
        verdicts: dict[str, Any] = {}
        best_seconds, waiting = plain.seconds, list(speedups)
        while waiting:
            speedup = waiting.pop(0)
            attempt = replace(best, phase_model=with_hardware(best.phase_model, **{speedup.key: True}))
            demanded, measured = speedup.setting(phase_model) is True, None
            try:
                measured = self._run(attempt, COMPILING_SECONDS if speedup is COMPILE else OTHER_SECONDS)
                fault = self._fault(speedup, attempt.phase_model, measured, plain, best_seconds)
            except (UserError, RunError) as error:
                fault = one_line(error)
            verdicts[speedup.key] = {
                "taken": demanded or not fault,
                "seconds": measured and measured.seconds,
                "fault": fault,
            }
            if fault and demanded and fault.startswith(_DIFFERS):
                raise RunError(f"hardware.{speedup.key} demands {speedup.title}, but {fault}. Set it to auto or false.")
            if fault and demanded:
                warn(f"Keeping {speedup.title}, as hardware.{speedup.key} demands, though {fault}.")
            elif fault:
                say(f"Dropped {speedup.title}: {fault}.")
                continue
            best = attempt
            compiling = verdicts.get(COMPILE.key)
            if speedup is GRAPH and compiling and not compiling["taken"] and compiling["fault"].startswith(_NO_FASTER):
                waiting.insert(0, COMPILE)  # Launches may have hidden its gain.
            if measured:
                if not fault:
                    say(f"Took {speedup.title}: a pass takes {_milliseconds(measured.seconds, best_seconds)}.")
                best_seconds, plan = measured.seconds, plan if demanded else measured.plan
        return replace(plan, trial={"versions": versions(), "plain_seconds": plain.seconds, "ways": verdicts})

    def _fault(
        self, speedup: Speedup, phase_model: PhaseModel, measured: Measurement, plain: Measurement, best_seconds: float
    ) -> str | None:
        assert plain.reference is not None
        if not getattr(measured.plan, speedup.field):
            return obstacle(speedup, phase_model, self.target, measured.plan.micro_batch, recomputes=True)
        if difference := plain.reference.disagreement(measured.results):
            return f"{_DIFFERS}: {difference}"
        if phase_model.recipe.hardware.memory == "min" and measured.plan.predicted_bytes > plain.plan.predicted_bytes:
            return "it takes more memory, and hardware.memory is min"
        if measured.seconds > _FASTER * best_seconds:
            return f"{_NO_FASTER}: a pass takes {_milliseconds(measured.seconds, best_seconds)}"
        return None

    def _run(self, attempt: Attempt, seconds: float) -> Measurement:
        def meanwhile() -> None:
            if self.should_stop() or self._seconds_left() < 0:
                raise _Stopped

        return run_isolated(self.backend.alone(), partial(with_plugins, loaded_plugins(), attempt), seconds, meanwhile)

    def _seconds_left(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.time()


def _milliseconds(seconds: float, before: float) -> str:
    return f"{1000 * seconds:.1f} ms, against {1000 * before:.1f}"
