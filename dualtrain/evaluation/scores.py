"""A model's outputs as scores, and scores as predictions."""

import numpy as np
import torch

from dualtrain.data.targets import LabelSpace


def to_scores(target: LabelSpace, logits: torch.Tensor) -> torch.Tensor:
    """[N, names]: probabilities, or values in the table's units. It also runs on a device."""
    own = logits[:, : target.outputs]
    if target.kind == "regression":
        return own * own.new_tensor(target.spreads) + own.new_tensor(target.means.tolist())
    if target.kind == "binary":
        return torch.cat([-own, own], 1).sigmoid()
    return own.sigmoid() if target.kind == "multilabel" else own.softmax(1)


def decide(target: LabelSpace, scores: np.ndarray, threshold: float = 0.5, separator: str = " ") -> list[str]:
    if target.kind == "regression":
        return [separator.join(f"{value:.7g}" for value in row) for row in scores.tolist()]
    if target.kind == "multilabel":
        return [separator.join(target.names[label] for label in np.flatnonzero(row >= threshold)) for row in scores]
    chosen = scores[:, 1] >= threshold if target.kind == "binary" else scores.argmax(1)
    return [target.names[position] for position in chosen.tolist()]


def as_scores(target: LabelSpace, truth: np.ndarray) -> np.ndarray:
    """The scores of a model that is never wrong."""
    if target.indexed:
        return (truth == np.arange(target.outputs)).astype(np.float32)
    return np.hstack([1 - truth, truth]) if target.kind == "binary" else truth


def describe(target: LabelSpace, truth: np.ndarray, separator: str = " ") -> list[str]:
    if target.indexed:
        return [target.names[int(position)] for position in truth[:, 0]]
    return decide(target, as_scores(target, truth), separator=separator)


def pooled(values: np.ndarray, members: np.ndarray, how: str) -> np.ndarray:
    """One row for each group. `members` holds each row's group, from 0."""
    order = np.argsort(members, kind="stable")
    _, starts, counts = np.unique(members[order], return_index=True, return_counts=True)
    if how == "max":
        return np.maximum.reduceat(values[order], starts)
    return np.add.reduceat(values[order].astype(np.float64), starts) / counts[:, None]


def pooled_scores(target: LabelSpace, scores: np.ndarray, members: np.ndarray, how: str) -> np.ndarray:
    if target.kind != "binary":
        return pooled(scores, members, how)
    return as_scores(target, pooled(scores[:, 1:], members, how))
