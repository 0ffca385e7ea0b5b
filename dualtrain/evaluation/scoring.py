"""The model's scores for a list of samples, each counted once, on any number of replicas."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dualtrain.backends.protocol import Backend
from dualtrain.data.targets import LabelSpace
from dualtrain.loading.loader import Loader
from dualtrain.loading.order import Share
from dualtrain.loading.requests import scoring_requests


@dataclass(frozen=True)
class Scores:
    values: np.ndarray
    """Logits or features."""
    readable: np.ndarray


def to_scores(target: LabelSpace, logits: Tensor, scale: LabelSpace | None = None) -> Tensor:
    """[N, names]: probabilities, or values standardised as those of `scale` are. It also runs on a device."""
    own = logits[:, : target.outputs]
    if target.kind == "regression":
        scale = scale or target
        ratios, offsets = np.divide(target.spreads, scale.spreads), (target.means - scale.means) / scale.spreads
        return own * own.new_tensor(ratios.tolist()) + own.new_tensor(offsets.tolist())
    if target.kind == "binary":
        return torch.cat([-own, own], 1).sigmoid()
    if target.kind == "multitarget":
        return torch.cat([each.softmax(1) for each in own.split(target.sizes, 1)], 1)
    return own.sigmoid() if target.kind == "multilabel" else own.softmax(1)


def score(
    network: Callable[..., Tensor],
    backend: Backend,
    loader: Loader,
    samples: np.ndarray,
    inputs: np.ndarray | None,
    micro_batch: int,
    flags: Callable[[], list[float]] | None = None,
    should_stop: Callable[[Sequence[float]], bool] = any,
    carried_width: int = 0,
) -> Scores | None:
    """None if it was cut short, by default when any replica is interrupted.

    After every pass, `should_stop` is given the sums of the replicas' `flags`. For all of a bag, `network` also takes
    and gives `carried_width` columns, as `Network` does.
    """
    flags, rows = flags or (lambda: [float(backend.interrupted())]), []
    first = 1 + len(flags())
    with closing(_passes(network, backend, loader, samples, inputs, micro_batch, flags, carried_width)) as passes:
        for downloaded in passes:
            rows.append(downloaded().numpy())
            done = len(rows) * len(rows[-1]) >= len(samples)
            if should_stop(rows[-1][:, 1:first].sum(0).tolist()) and not done:
                return None
    table = np.concatenate(rows)[: len(samples)]
    return Scores(table[:, first:], table[:, 0] > 0)


def _passes(
    network: Callable[..., Tensor],
    backend: Backend,
    loader: Loader,
    samples: np.ndarray,
    inputs: np.ndarray | None,
    micro_batch: int,
    flags: Callable[[], list[float]],
    carried_width: int,
) -> Generator[Callable[[], Tensor], None, None]:
    """Rows of weight, flags and outputs. Each pass is handed over once the next has been started."""
    share = Share(backend.rank, backend.replicas, micro_batch)
    requests = scoring_requests(samples, loader.framing, loader.source.shapes.sizes, share, inputs)
    previous = None
    bag, carried, weights = loader.source.shapes.bag, None, None
    whole = bool(bag and bag.scores_all)
    with closing(loader.parts(requests, whole)) as parts:
        for batch, request in ((backend.place(batch), request) for batch, request in parts):
            with torch.no_grad():
                if whole:
                    if carried is None:
                        carried = backend.constant([0.0] * micro_batch * carried_width).view(micro_batch, -1)
                    outputs = network(batch, carried)
                    carried, outputs = outputs[:, :carried_width], outputs[:, carried_width:]
                else:
                    outputs = network(batch)
                weights = batch.weights if weights is None else weights * batch.weights
                if not request.last:
                    continue
                raised = backend.constant(flags()).expand(micro_batch, -1)
                rows = torch.cat([weights[:, None], raised, outputs], dim=1)
            carried = weights = None
            del raised, outputs
            gathered = backend.download(backend.gather(rows))
            if previous is not None:
                yield previous
            previous = gathered
    if previous is not None:
        yield previous
