"""The step under its plan."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from typing import TypeVar

from dualtrain.atomic import write_json
from dualtrain.backends.protocol import Backend
from dualtrain.data.batch import Batch
from dualtrain.memory.plan import StagePlan
from dualtrain.memory.workload import Workload
from dualtrain.models.network import Network
from dualtrain.training.folder import RunFolder
from dualtrain.training.state import State
from dualtrain.training.step import Report, Step

Result = TypeVar("Result")


class FittedStep:
    def __init__(self, workload: Workload, state: State, backend: Backend, folder: RunFolder | None) -> None:
        recipe, layout = workload.recipe, workload.layout(backend.replicas)
        self._backend, self._folder = backend, folder
        sizes = layout.micro_batches(recipe.hardware.micro_batch)
        micro_batch = max([size for size in sizes if size <= recipe.train.norm_group] or sizes[:1])
        passes = layout.batch_size // backend.replicas // micro_batch
        self.plan = StagePlan(micro_batch, passes, 3 * sum(tensor.nbytes for tensor in state.model.parameters()))
        self.network = Network(state.model, recipe.train.image_size, backend)
        grouping = layout.grouping(micro_batch, backend)
        self._step = Step(state, self.network, recipe.train, recipe.run.seed, backend, grouping, passes)

    def __call__(
        self, batches: Callable[[int, int], Iterable[Batch]], rate: float, ballot: Callable[[], list[float]]
    ) -> Report:
        return self._step(partial(batches, self.plan.micro_batch, self.plan.accumulation), rate, ballot)

    def within_memory(self, work: Callable[[int], Result]) -> Result:
        """Do work without gradients, given the micro-batch to use."""
        return work(self.plan.micro_batch)

    def record_plan(self) -> None:
        if self._folder is not None:
            write_json(self._folder.plan_file, {"stages": [asdict(self.plan)]})

    def peak_bytes(self) -> int | None:
        return self._backend.peak_bytes()
