"""Heat maps for the report's worst mistakes. They are a nicety, so they get only the time and memory to spare."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import psutil
import torch
from torch import Tensor

from dualtrain.backends.eager.apart import backend_apart
from dualtrain.backends.protocol import Backend
from dualtrain.console import say
from dualtrain.data.dataset import Dataset
from dualtrain.errors import RunError, one_line
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.loader import Loader
from dualtrain.loading.requests import scoring_requests
from dualtrain.loading.sampler import Share
from dualtrain.models.build import build_model
from dualtrain.models.network import Network, place_model
from dualtrain.models.saliency import find_saliency
from dualtrain.recipe.schema import Recipe
from dualtrain.tasks.labels import Labels
from dualtrain.tasks.vector import vector_task

_SECONDS, _RESERVED_SECONDS = 15, 15


@dataclass
class Explainer:
    recipe: Recipe
    """Of the last stage."""
    dataset: Dataset
    labels: Labels
    weights: dict[str, Tensor]
    backend: Backend
    seconds_left: float
    host_bytes_left: int

    def __call__(self, samples: np.ndarray) -> Iterator[tuple[str, list[np.ndarray]]]:
        try:
            yield from self._explained(samples)
        except Exception as error:
            say(f"The report lacks some heat maps ({one_line(error)}). `dualtrain explain` draws them.")

    def _explained(self, samples: np.ndarray) -> Iterator[tuple[str, list[np.ndarray]]]:
        """With a copy of the model that is not checkpointed. A TPU's host does it, and compiles nothing."""
        recipe, encoding, shapes = self.recipe, self.labels.encoding, self.dataset.shapes
        backend = backend_apart(self.backend.device if self.backend.device.type == "cuda" else "cpu", "fp32")
        deadline, kept = time.monotonic() + min(_SECONDS, self.seconds_left - _RESERVED_SECONDS), [0]
        spare = min(self.host_bytes_left, psutil.virtual_memory().available) // 2
        spare -= sum(tensor.nbytes for tensor in self.weights.values())

        passes = 1  # Two for each view, one after the other.

        def check() -> None:
            if time.monotonic() > deadline or kept[0] > spare:
                raise RunError("they would take too much time or memory")

        def count(tensor: Tensor) -> Tensor:
            kept[0] += tensor.nbytes * tensor.is_cpu // passes
            return tensor.detach()

        task = vector_task(encoding.main, "explain")
        check()
        model = build_model(recipe.model, encoding, [recipe.train.image_size], views=shapes.views)
        model.load_state_dict(self.weights)
        network, cropping = Network(place_model(model, backend), recipe, backend).eval(), Cropping.of(recipe)
        requests = scoring_requests(samples, cropping, shapes.sizes, Share(0, 1, 1), self.labels.inputs)
        loader = Loader(self.dataset, cropping, workers=1, prefetch=0, allocate=backend.staging, warn=lambda _: None)
        with closing(loader):
            for batch in map(backend.place, loader.batches(requests)):
                kept[0], passes = 0, 2 * int((batch.sizes[..., 0] > 0).sum())
                with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
                    saliency = find_saliency(network, partial(list, [batch]), task, None, check)
                yield task.names[saliency.name], saliency.maps
