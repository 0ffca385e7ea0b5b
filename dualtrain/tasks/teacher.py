"""`Teacher`: a task's option that names a finished run, whose model the task learns from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic_core import core_schema

from dualtrain.errors import UserError, quoted
from dualtrain.recipe.schema import Model
from dualtrain.tasks.encoding import Encoding

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class TeacherModel:
    """One run's model, as all that it takes to build it again."""

    address: str
    settings: Model
    encoding: Encoding
    size: tuple[int, int]
    normalisation: dict[str, list[float]] | None
    weights: Callable[[], dict[str, Tensor]]
    sha256: str


@dataclass(frozen=True)
class Teacher:
    """The type of an option that names a finished run, or a run of all folds.

    That run counts as an ancestor of the new one, so the new one is never validated on what the teacher trained on.
    Of its folds, only those are used that did not.
    """

    address: str
    models: Sequence[TeacherModel] = ()
    """`train` and `plan` find these, once the split is known."""

    def module(self, pretrained: bool, names: Sequence[str] | None = None) -> nn.Module:
        """A module from `MicroBatch.pixels` to the teacher's probabilities, [N, classes], in the order of `names`."""
        from dualtrain.tasks.teacher_ensemble import TeacherEnsemble

        if not self.models:
            raise UserError(f"The teacher {self.address} is opened only for training, and for a plan of packed data.")
        own = self.models[0].encoding.main.names
        if names is not None and sorted(names) != sorted(own):
            raise UserError(f"The teacher {self.address} knows {quoted(own)}, and this run's data {quoted(names)}.")
        return TeacherEnsemble(self.models, pretrained, [own.index(name) for name in names or own])

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(cls._of)

    @classmethod
    def _of(cls, given: Any) -> Teacher:
        if not isinstance(given, Teacher | str | int) or given == "":
            raise ValueError("expected a run's folder")
        return given if isinstance(given, Teacher) else cls(str(given))
