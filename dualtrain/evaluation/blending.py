"""Several runs' scores as one, and the search for the best such blend."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dualtrain.evaluation.evaluator import AveragingEvaluator

_QUANTILES = 257


@dataclass(frozen=True)
class Blend:
    weights: np.ndarray
    quantiles: np.ndarray | None = None
    """For a blend of ranks: [runs, labels, levels] of the scores that it was fitted on, with 0 and 1 at the ends.

    So an image's rank does not depend on the images beside it. The mean rank is turned back into a probability.
    """
    temperature: float = 1.0

    @property
    def method(self) -> str:
        return "scores" if self.quantiles is None else "ranks"

    def __call__(self, tables: Sequence[np.ndarray]) -> np.ndarray:
        """Blend the runs' scores. The temperature is the task's to apply."""
        terms = np.stack(tables) if self.quantiles is None else _ranks(tables, self.quantiles)
        return self.of_terms(terms, tables[0].shape[1])

    def of_terms(self, terms: np.ndarray, width: int) -> np.ndarray:
        """Blend the runs' scores or ranks into `width` columns of scores."""
        mean = np.tensordot(self.weights, terms, 1)
        if self.quantiles is None:
            return mean
        scales = np.tensordot(self.weights, self.quantiles, 1)
        chances = [np.interp(ranks, _levels(scale), scale) for ranks, scale in zip(mean.T, scales, strict=True)]
        # Of two classes, only the second is ranked.
        return np.stack([1 - chances[0], *chances] if len(chances) < width else chances, 1)


def best_blends(evaluator: AveragingEvaluator, tables: list[np.ndarray]) -> Iterator[tuple[Blend, np.ndarray]]:
    """The best on all samples, and then without each fold in turn. Each comes with its scores of all samples.

    Weights are fitted by least squares, which is smooth and so overfits less than a search for the metric would.
    The first metric then chooses between those, equal weights, and each run alone.
    """
    count, folds, sign = len(tables), evaluator.cases.cross_folds, evaluator.sign
    scores, quantiles = np.stack(tables), _quantiles(tables, evaluator.ranked_columns)
    ranks = scores if quantiles is None else _ranks(tables, quantiles)
    errors = np.nan_to_num(evaluator.residuals(scores))

    def scored(blend: Blend) -> np.ndarray:
        return blend.of_terms(scores if blend.quantiles is None else ranks, scores.shape[2])

    def judged(blend: Blend) -> tuple[Blend, np.ndarray]:
        return blend, np.nan_to_num(sign * evaluator.without_each_fold(scored(blend)), nan=-np.inf)

    equal, *alone = (judged(Blend(weights)) for weights in (np.full(count, 1 / count), *np.eye(count)))
    for turn, rows in enumerate(folds != fold for fold in range(-1, folds.max() + 1)):
        fitted = [Blend(_least_error(errors[:, rows].reshape(count, -1)))]
        if quantiles is not None:
            fitted.append(Blend(_best_fit(ranks[:, rows], evaluator.y_true[rows, -ranks.shape[2] :]), quantiles))
        blends = (judged(each) for each in fitted if np.count_nonzero(each.weights) > 1)
        best = max([equal, *blends, *alone], key=lambda pair: pair[1][turn])[0]
        yield best, scored(best)


def _quantiles(tables: list[np.ndarray], columns: int) -> np.ndarray | None:
    """None where ranks would not do: several classes' no longer add up to 1, and values lose their unit."""
    if not columns:
        return None
    places = np.linspace(0, len(tables[0]) - 1, _QUANTILES).round().astype(int)
    inner = np.stack([np.sort(table[:, -columns:].T)[:, places] for table in tables])
    return np.pad(inner, ((0, 0), (0, 0), (1, 1)), constant_values=(0, 1))


def _levels(quantiles: np.ndarray) -> np.ndarray:
    return np.linspace(0, 1, len(quantiles))


def rank_curve(quantiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct scores among one label's quantiles, and the rank of each, from 0 to 1."""
    values, places, counts = np.unique(quantiles, return_inverse=True, return_counts=True)
    return values, np.bincount(places, _levels(quantiles)) / counts


def _ranks(tables: Sequence[np.ndarray], quantiles: np.ndarray) -> np.ndarray:
    def ranked(column: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return np.interp(column, *rank_curve(scale))

    return np.array(
        [list(map(ranked, table.T[-len(own) :], own)) for table, own in zip(tables, quantiles, strict=True)]
    ).transpose(0, 2, 1)


def _least_error(errors: np.ndarray) -> np.ndarray:
    """The weights that add up to 1 and leave the least squared error. One more observation asks for that sum."""
    products = errors @ errors.T
    return _weights(np.pad(products / (products.max() or 1), (0, 1)) + 1)


def _best_fit(ranks: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The weights whose sum correlates best with the truth."""
    known = ~np.isnan(truth)
    columns = np.concatenate([ranks, np.nan_to_num(truth)[None]]) * known
    centred = ((columns - columns.sum(1, keepdims=True) / np.maximum(1, known.sum(0))) * known).reshape(
        len(columns), -1
    )
    return _weights(centred @ centred.T)


def _weights(products: np.ndarray) -> np.ndarray:
    """Least squares without negative weights, from the products of the terms and, last, their aim."""
    from scipy.optimize import nnls

    values, vectors = np.linalg.eigh(products)
    root = (vectors * np.sqrt(values.clip(0))).T
    weights = nnls(root[:, :-1], root[:, -1], maxiter=100 * len(root))[0]
    return weights / weights.sum() if weights.any() else np.full(len(weights), 1 / len(weights))
