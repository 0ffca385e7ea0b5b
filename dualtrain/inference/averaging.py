"""Averaging the weights of several runs (a model soup), and measuring BatchNorm's statistics for the result."""

from contextlib import closing

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dualtrain.backends.protocol import Backend
from dualtrain.data.dataset import Dataset
from dualtrain.errors import RunError, UserError
from dualtrain.inference.job import loader_for
from dualtrain.inference.trained import TrainedRun
from dualtrain.layers.norm import GroupedNorm, Grouping, RunningStatistics, live_norms, regroup_norms
from dualtrain.loading.requests import scoring_requests
from dualtrain.loading.sampler import Share
from dualtrain.models.network import Network, place_model
from dualtrain.recipe.schema import Hardware
from dualtrain.tasks.labels import Labels

_LEAST_COSINE = 0.2
"""Between two runs' typical weight matrix. Independent random starts give about 0."""
_MOST_SAMPLES = 2048


def mean_weights(runs: list[TrainedRun]) -> dict[str, Tensor]:
    """One run's weights are read at a time. Runs that did not start from the same weights are refused."""
    first = runs[0].model().state_dict()
    sums = {name: each.double() for name, each in first.items() if each.is_floating_point()}
    for run in runs[1:]:
        weights, both = run.model().state_dict(), f"{runs[0].address} and {run.address}"
        if {name: each.shape for name, each in weights.items()} != {name: each.shape for name, each in first.items()}:
            raise UserError(f"{both} have tensors of other names or shapes. `predict` can average their scores.")
        cosines = [
            F.cosine_similarity(each.flatten().float(), first[name].flatten().float(), 0).item()
            for name, each in weights.items()
            if each.dim() > 1 and each.is_floating_point()
        ]
        if np.median(cosines) < _LEAST_COSINE:
            raise UserError(
                f"{both} did not start from the same weights, so their mean would predict nothing. Start both from "
                "one pretrained model, one model.init_from or one run.seed. `predict` can average their scores."
            )
        sums = {name: total + weights[name] for name, total in sums.items()}
    return first | {name: (total / len(runs)).to(first[name].dtype) for name, total in sums.items()}


def norm_statistics(
    run: TrainedRun, weights: dict[str, Tensor], dataset: Dataset, labels: Labels, hardware: Hardware, backend: Backend
) -> dict[str, Tensor]:
    """BatchNorm's running statistics under these weights, from training samples that are not augmented.

    `run` is one of the averaged runs. A layer whose statistics are still that run's was frozen, and is left out.
    """
    model = run.model()
    unchanged = {name for name, each in model.state_dict().items() if torch.equal(each, weights[name])}
    model.load_state_dict(weights)
    regroup_norms(model, backend.traits)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, GroupedNorm)}
    for name, layer in layers.items():
        layer.frozen = {f"{name}.running_mean", f"{name}.running_var"} <= unchanged
    if not live_norms(model):
        return {}
    network = Network(place_model(model, backend), run.recipe, backend).eval()
    for layer in live_norms(model):
        layer.training = True
    statistics, size = RunningStatistics(model, Grouping()), run.recipe.train.norm_group
    count = min(len(labels.training), _MOST_SAMPLES) // size * size
    samples = np.random.default_rng(0).permutation(labels.training)[:count]
    total = backend.constant([0.0] * (1 + statistics.size))
    with closing(loader_for(dataset, [run], hardware, backend, size)) as loader, torch.no_grad():
        share = Share(backend.rank, backend.replicas, size)
        requests = scoring_requests(samples, loader.cropping, dataset.shapes.sizes, share, labels.inputs)
        for batch in map(backend.place, loader.batches(requests)):
            network(batch)
            whole = batch.weights.amin(0, keepdim=True)  # Not a group that only fills a pass, or lacks an image.
            total = total + torch.where(whole > 0, torch.cat([whole, *statistics.collect()]), 0)
            backend.end_step()
    total = backend.sum(total).cpu()
    if not (total[0] and total.isfinite().all()):
        raise RunError("BatchNorm's statistics can't be measured: the images are unreadable, or the values overflow.")
    names = [f"{name}.running_{each}" for name in layers if not layers[name].frozen for each in ("mean", "var")]
    means = (total[1:] / total[0]).split([len(weights[name]) for name in names])
    return {name: each.clone() for name, each in zip(names, means, strict=True)}
