"""What picking the best of several settings is worth, measured on samples that had no say in the pick."""

import math

import numpy as np

from dualtrain.runs.validated import stored_validation


def cross_fitted_best(settings: list[list[str]]) -> float:
    """The first metric, when each fold of the validation samples is scored by the setting that is best on the others.

    Each setting is the addresses of its seeds' runs, which are read one at a time. NaN unless all share their samples.
    """
    first = stored_validation(settings[0][0])
    rows = first.cases.by_id[first.readable[first.cases.by_id]]
    evaluator = first.take(rows).evaluator()
    name, folds, sign = evaluator.metric_names[0], evaluator.cases.cross_folds, evaluator.sign

    def scores(address: str) -> np.ndarray | None:
        run = stored_validation(address)
        run = run.take(run.cases.by_id[run.readable[run.cases.by_id]])
        is_alike = run.task.names == first.task.names and np.array_equal(run.cases.ids, evaluator.cases.ids)
        return run.scores if is_alike and np.array_equal(run.cases.truth, evaluator.cases.truth, True) else None

    on_others = np.zeros((len(settings), folds.max() + 1))
    for total, runs in zip(on_others, settings, strict=True):
        for table in map(scores, runs):
            if table is None:
                return math.nan
            total += sign * evaluator.without_each_fold(table)[1:] / len(runs)
    picks, values = np.nan_to_num(on_others, nan=-np.inf).argmax(0)[folds], []
    for seed in range(min(len(settings[pick]) for pick in set(picks))):
        held_out = np.empty_like(first.scores[rows])
        for pick in set(picks):
            if (table := scores(settings[pick][seed])) is not None:
                held_out[picks == pick] = table[picks == pick]
        values.append(evaluator.value(name, held_out, evaluator.held_out_thresholds(held_out)))
    return float(np.mean(values))
