"""`dualtrain.probe`: a small model on fixed features, over the folds that training would use."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dualtrain.console import tell
from dualtrain.data.splits import each_fold
from dualtrain.dataframes import Tabular
from dualtrain.errors import UserError
from dualtrain.evaluation.cases import Cases
from dualtrain.inference.destination import PREDICTIONS, predictions_file
from dualtrain.inference.features import Features, read_features
from dualtrain.plugin_guard import naming_plugin_lines
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.loading import Overrides, RecipeLike, load_recipe
from dualtrain.resolving.resolver import resolve
from dualtrain.runs.predictions import write_predictions
from dualtrain.runs.truth import validated_cases
from dualtrain.system.addresses import check_paths
from dualtrain.tasks.encoding import WEIGHT
from dualtrain.tasks.kinds import task_type
from dualtrain.tasks.labels import Labels, read_labels
from dualtrain.tasks.metrics import check_metrics
from dualtrain.tasks.predictions import NO_PREDICTIONS, Predictions
from dualtrain.tasks.vector import vector_task

MAX_SVM_SAMPLES = 30_000


@dataclass(frozen=True)
class ProbeResult(Tabular):
    """The out-of-fold metrics and predictions of `probe`."""

    metrics: dict[str, float]
    """Out of fold."""
    path: Path
    test_path: Path | None
    unreadable: list[str] = field(default_factory=list)
    """The ids of the samples without features. Their rows are blank, and no metric counts them."""
    _table: Predictions = field(default=NO_PREDICTIONS, repr=False, compare=False)

    def to_arrow(self) -> pa.Table:
        """The out-of-fold predictions."""
        return self._table.to_arrow()


@naming_plugin_lines()
def probe(
    recipe: RecipeLike,
    features: str | Path,
    out: str | Path,
    overrides: Overrides = (),
    *,
    model: str = "svm",
    c: float = 1.0,
    test: str | Path | None = None,
    test_out: str | Path | None = None,
    plugins: Plugins = (),
) -> ProbeResult:
    """Fit `svm` (for regression, SVR) or `linear` to the features of `embed`, and write out-of-fold predictions.

    A smaller `c` regularises more. The features in `test` get the folds' mean, written to `test_out`.
    """
    check_paths(features=features, out=out, test=test, test_out=test_out)
    checked, _ = load_recipe(recipe, overrides), load_plugins(plugins)
    resolved = resolve(checked)
    resolved.announce()
    dataset, settings, data = resolved.dataset, resolved.recipe.task, resolved.recipe.data
    split = data.validation
    if model not in ("svm", "linear") or not 0 < c < np.inf or (test is None) != (test_out is None):
        raise UserError("--model must be svm or linear, --c above 0, and --test and --test-out come together.")
    if split is None or not task_type(settings.kind).averages_scores:
        raise UserError("probe needs data.validation, and a task other than retrieval or segmentation.")
    check_metrics(settings)
    inputs = [features, test, data.table]
    path = predictions_file(out, inputs)
    test_path = None if test_out is None else predictions_file(test_out, inputs, "--test-out")
    if test_path and test_path.resolve() == path.resolve():
        raise UserError("--out and --test-out name one file: choose two.")
    new = None if test is None else read_features(test)
    known = _in_order(read_features(features), dataset.ids.to_pylist())
    if new and new.values.shape[1] != known.values.shape[1]:
        raise UserError(f"{new.path} and {known.path} hold the features of different models.")
    splits = [split] if split.value is not None else each_fold(dataset, split)
    folds = [read_labels(dataset, data.model_copy(update={"validation": each}), settings) for each in splits]
    tell([*dataset.notes, *folds[0].notes, *folds[0].warnings(settings)])
    folds = _without_trained(folds, known)
    if model == "svm" and len(folds[0].training) > MAX_SVM_SAMPLES:
        raise UserError(f"An SVM takes up to {MAX_SVM_SAMPLES:,} samples: use --model linear, or data.fraction.")
    task, held, tested = folds[0].task, [], []
    for labels in folds:
        parts = [_rows(known, labels.validation), *([new] if new else [])]
        scores = _fitted_scores(model, c, labels, known, np.nan_to_num(np.vstack([part.values for part in parts])))
        scores[~np.concatenate([part.readable for part in parts])] = np.nan
        held.append(scores[: len(labels.validation)])
        tested.append(scores[len(labels.validation) :])
    cases = Cases.joined(
        [
            replace(validated_cases(resolved.recipe, dataset, labels), folds=np.full(len(labels.validation), number))
            for number, labels in enumerate(folds)
        ]
    )
    order = np.argsort(cases.samples)
    cases, scores = cases.take(order), np.vstack(held)[order]
    table = task.predictions(settings, cases.ids.tolist(), scores, 0.5)
    write_predictions(path, table, PREDICTIONS)
    if new and test_path:
        write_predictions(test_path, task.predictions(settings, new.ids, np.mean(tested, 0), 0.5), PREDICTIONS)
    counted = known.readable[cases.samples]
    evaluator = task.evaluator(settings, cases.take(counted))
    metrics = evaluator.measure(scores[counted]) | evaluator.tuned(scores[counted])
    return ProbeResult(metrics, path, test_path, [*cases.ids[~counted], *(new.unreadable if new else ())], table)


def _without_trained(folds: list[Labels], known: Features) -> list[Labels]:
    """A sample's features give its label away if the weights were trained on it, so it is only fitted on."""
    held_out = [replace(each, validation=each.validation[~known.trained_on[each.validation]]) for each in folds]
    before, after = (sum(len(each.validation) for each in some) for some in (folds, held_out))
    fault = f"The weights that gave {known.path} were trained on {before - after:,} of the {before:,} held-out samples"
    if not after:
        raise UserError(f"{fault}. Use the split of their run, or features of weights that have not seen these data.")
    tell([f"{fault}. Those are neither predicted nor scored."] if after < before else [])
    return [each for each in held_out if len(each.validation)]


def _rows(features: Features, rows: np.ndarray) -> Features:
    ids = [features.ids[row] for row in rows]
    return Features(features.path, ids, features.values[rows], features.readable[rows], features.trained_on[rows])


def _in_order(features: Features, ids: list[str]) -> Features:
    if features.ids == ids:
        return features
    places = {name: place for place, name in enumerate(features.ids)}
    if missing := [name for name in ids if name not in places]:
        raise UserError(f"{features.path} lacks {len(missing)} of the recipe's samples, such as {missing[0]}.")
    return _rows(features, np.array([places[name] for name in ids]))


def _fitted_scores(model: str, c: float, labels: Labels, known: Features, queries: np.ndarray) -> np.ndarray:
    samples = labels.training[known.readable[labels.training]]
    given = known.values[samples]
    centre, spread = given.mean(0), given.std(0) + 1e-6
    weights = labels.targets[WEIGHT][samples] if labels.encoding.weighted else np.ones(len(samples))
    fitter = _Probe(model, c, (given - centre) / spread, weights, (queries - centre) / spread)
    return vector_task(labels.task, "probe").probed(labels.truth[samples], fitter)


@dataclass(frozen=True)
class _Probe:
    """Fits scikit-learn's model to the `given` features, and predicts the `queries`."""

    model: str
    c: float
    given: np.ndarray
    weights: np.ndarray
    queries: np.ndarray

    def regress(self, values: np.ndarray, known: np.ndarray) -> np.ndarray:
        from sklearn.linear_model import Ridge
        from sklearn.svm import SVR

        regressor = SVR(C=self.c) if self.model == "svm" else Ridge(self.given.shape[1] / self.c / 10)
        return regressor.fit(self.given[known], values[known], self.weights[known]).predict(self.queries)

    def classify(self, classes: np.ndarray, known: np.ndarray, count: int) -> np.ndarray:
        from sklearn.calibration import CalibratedClassifierCV
        from sklearn.linear_model import LogisticRegression
        from sklearn.svm import SVC

        given, classes, weights = self.given[known], classes[known].astype(int), self.weights[known]
        chances, (present, sizes) = np.zeros((len(self.queries), count)), np.unique(classes, return_counts=True)
        if self.model == "svm" and len(present) > 1 and sizes.min() < 3:
            raise UserError("An SVM's probabilities need 3 training samples of each class: use --model linear.")
        classifier: Any = LogisticRegression(C=self.c * 10 / given.shape[1], max_iter=1000)
        if self.model == "svm":
            classifier = CalibratedClassifierCV(SVC(C=self.c), cv=3, ensemble=False)
        fits = len(present) > 1
        chances[:, present] = classifier.fit(given, classes, weights).predict_proba(self.queries) if fits else 1
        return chances
