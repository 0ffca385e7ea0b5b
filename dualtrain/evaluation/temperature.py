"""One number that makes probabilities as sure as they deserve to be. It leaves each sample's best class as it is."""

import numpy as np
from scipy import special

from dualtrain.data.targets import LabelSpace
from dualtrain.evaluation.scores import LEAST_CHANCE

_FURTHEST = 20.0


def tempered(target: LabelSpace, scores: np.ndarray, temperature: float) -> np.ndarray:
    return scores if temperature == 1 else _chances(target, _logits(target, scores) / temperature)


def fit_temperature(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> float:
    """The one with the least loss. The truth is smoothed by one sample's worth, or flawless scores would ask for 0."""
    from scipy.optimize import brentq

    logits, share = _logits(target, scores).astype(np.float32), 1 / (len(scores) + 1)
    logits[np.isnan(y_true)] = 0  # So a blank label adds nothing to either sum.
    truth = np.nan_to_num(y_true) * (1 - share) + share * target.even_chances
    wanted, limit = (truth * logits).sum(dtype=np.float64), float(np.log(_FURTHEST))

    def slope(log_temperature: float) -> float:
        chances = _chances(target, logits * np.float32(np.exp(-log_temperature)))
        return float((chances * logits).sum(dtype=np.float64) - wanted)

    coldest, hottest = slope(-limit), slope(limit)
    if coldest * hottest < 0:
        return float(np.exp(brentq(slope, -limit, limit, xtol=2e-3)))
    return _FURTHEST if hottest > 0 else 1 / _FURTHEST if coldest < 0 else 1.0


def _logits(target: LabelSpace, scores: np.ndarray) -> np.ndarray:
    logits = np.log(np.maximum(scores, 1e-30))
    return logits - np.log(np.maximum(1 - scores, LEAST_CHANCE)) if target.kind == "multilabel" else logits


def _chances(target: LabelSpace, logits: np.ndarray) -> np.ndarray:
    if target.kind == "multitarget":
        return np.hstack([special.softmax(logits[:, place], 1) for place, _ in target.parts])
    return special.expit(logits) if target.kind == "multilabel" else special.softmax(logits, 1)
