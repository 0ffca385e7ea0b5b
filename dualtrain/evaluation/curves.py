"""ROC, precision-recall and calibration curves, with few enough points to store."""

from typing import Any

import numpy as np

from dualtrain.data.targets import LabelSpace
from dualtrain.evaluation.bootstrap import Draws
from dualtrain.evaluation.bootstrap_metrics import ranked_counts
from dualtrain.evaluation.definitions import yes_or_no

_MOST_CLASSES, _BINS = 8, 10


def curves(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> dict[str, dict[str, Any]]:
    """The x and y of each curve, for the most frequent classes or labels, each against the rest."""
    if target.kind == "regression" or not np.isfinite(scores).all():
        return {}
    truth, scores = yes_or_no(target, y_true, scores)
    names, known = target.names[-truth.shape[1] :], ~np.isnan(y_true[:, -truth.shape[1] :])
    positives = (truth & known).sum(0)
    usable = [
        column for column in np.argsort(-positives, kind="stable") if 0 < positives[column] < known[:, column].sum()
    ]
    result = {}
    for column in sorted(usable[:_MOST_CLASSES]):
        real, y_pred = truth[known[:, column], column], scores[known[:, column], column]
        everything = Draws(np.zeros(len(real), int), np.ones((1, 1), np.float32))
        (found,), (false,) = ranked_counts(real, y_pred, everything)
        recall, chosen = found / found[-1], found + false > 0
        bins = [rows for each in range(_BINS) if (rows := np.minimum(y_pred * _BINS // 1, _BINS - 1) == each).any()]
        points = {
            "roc": [false / false[-1], recall],
            "precision": [recall[chosen], found[chosen] / (found + false)[chosen]],
            "calibration": [[y_pred[rows].mean() for rows in bins], [real[rows].mean() for rows in bins]],
        }
        result[names[column]] = {kind: np.array(each, float).round(4).tolist() for kind, each in points.items()}
    return result
