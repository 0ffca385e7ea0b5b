"""A `Teacher`'s models as one module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dualtrain.errors import UserError
from dualtrain.models.build import build_model
from dualtrain.models.network import run_model
from dualtrain.transforms.preprocessor import normalisation_of, normalised, scaling_of
from dualtrain.transforms.resample import resized


class TeacherEnsemble(nn.Module):
    """Each model sees the student's images at its own size and with its own normalisation."""

    scalings: Tensor

    def __init__(self, runs: Sequence[Any], pretrained: bool, order: list[int]) -> None:
        super().__init__()
        self._runs, self._order = runs, order
        self.models = nn.ModuleList(build_model(run.settings, run.encoding, [run.size]) for run in runs)
        pairs = list(zip(runs, self.models, strict=True))
        for run, model in pairs if pretrained else ():
            try:
                model.load_state_dict(run.weights())
            except RuntimeError as error:
                raise UserError(f"The weights of {run.address} are damaged or not that run's: {error}") from None
        scalings = [scaling_of(run.normalisation or normalisation_of(model)) for run, model in pairs]
        self.register_buffer("scalings", torch.tensor(scalings))

    def forward(self, pixels: Tensor) -> Tensor:
        present, first = torch.ones_like(pixels[:, :1, 0, 0], dtype=torch.bool), self._runs[0].encoding.main
        each = [
            run.encoding.activate(
                run_model(model, normalised(resized(pixels, run.size), scaling), present, pixels[:, :0, 0, 0]), first
            )
            for run, model, scaling in zip(self._runs, self.models, self.scalings, strict=True)
        ]
        mean = torch.stack(each).mean(0)
        return mean if self._order == sorted(self._order) else torch.stack([mean[:, at] for at in self._order], 1)
