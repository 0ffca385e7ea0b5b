"""ROC, precision-recall and calibration curves, with few enough points to store."""

from typing import Any

import numpy as np

from dualtrain.evaluation.bootstrap import Draws
from dualtrain.tasks.classification.base import Classification
from dualtrain.tasks.classification.ranking import ranked_counts

_MOST_CLASSES, _BINS = 8, 10


def curves(task: Classification, y_true: np.ndarray, scores: np.ndarray) -> dict[str, dict[str, Any]]:
    """The x and y of each curve, for the most frequent classes or labels, each against the rest."""
    if not np.isfinite(scores).all():
        return {}
    truth, scores = task.each_against_the_rest(y_true, scores)
    names, known = task.names[-truth.shape[1] :], ~np.isnan(y_true[:, -truth.shape[1] :])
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
