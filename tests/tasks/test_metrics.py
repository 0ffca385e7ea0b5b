import numpy as np
import pytest
from sklearn import metrics as sk

from dualtrain.evaluation.cases import Cases
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks.base import Gallery
from dualtrain.tasks.classification.exclusive import Multiclass
from dualtrain.tasks.classification.yes_or_no import Binary
from dualtrain.tasks.kinds import task_type
from dualtrain.tasks.regression.task import Regression
from dualtrain.tasks.retrieval.matching import NEW, best_threshold, match


def measure(task, target, truth, scores, pools):
    """Rows 0, 4, 8 and so on form one of four folds."""
    rows, blank = np.arange(len(truth)), np.full(len(truth), "", object)
    pools = blank if pools is None else pools.astype(str).astype(object)
    evaluator = target.evaluator(task, Cases(rows.astype(str), rows, truth.astype(float), blank, pools, rows % 4))
    return evaluator.measure(scores) | evaluator.tuned(scores)


def cross_fitted_f1(truth, scores):
    """Each fold is cut halfway between the two scores of the other folds that give them their best F1."""
    said, folds = np.zeros(truth.shape, bool), np.arange(len(truth)) % 4
    for fold in range(4):
        real, given = truth[folds != fold].ravel(), scores[folds != fold].ravel()
        precision, recall, cuts = sk.precision_recall_curve(real, given)
        f1 = (2 * precision * recall / np.maximum(precision + recall, 1e-12))[:-1].round(12)
        best = len(f1) - 1 - f1[::-1].argmax()
        said[folds == fold] = scores[folds == fold] >= (cuts[best] + (cuts[best - 1] if best else 0)) / 2
    return sk.f1_score(truth.ravel(), said.ravel())


def measured(kind, names, truth, scores, pools=None, **keys):
    names_of_scores = [str(column) for column in range(scores.shape[1])]
    target = task_type(kind).placeholder(names_of_scores, len(names_of_scores), [])
    return measure(TaskSection(kind=kind, metrics=names, **keys), target, truth.reshape(len(scores), -1), scores, pools)


def both(positive):
    return np.stack([1 - np.array(positive), positive], 1)


@pytest.mark.parametrize("seed", range(5))
def test_binary_metrics_equal_scikit_learns(seed):
    random = np.random.default_rng(seed)
    truth = (random.random(200) < 0.2).astype(float)
    chances = ((0.3 * truth + random.random(200)) / 1.3).round(2)  # With ties.
    found = measured("binary", ["accuracy", "roc_auc", "average_precision", "f1", "rmse"], truth, both(chances))
    threshold = found.pop("threshold")
    assert found == pytest.approx(
        {
            "accuracy": sk.accuracy_score(truth, chances >= 0.5),
            "roc_auc": sk.roc_auc_score(truth, chances),
            "average_precision": sk.average_precision_score(truth, chances),
            "f1": cross_fitted_f1(truth, chances),
            "rmse": sk.mean_squared_error(truth, chances) ** 0.5,
        }
    )
    assert sk.f1_score(truth, chances >= threshold) == max(sk.f1_score(truth, chances >= cut) for cut in set(chances))


def test_multi_class_metrics_equal_scikit_learns():
    random = np.random.default_rng(0)
    truth, scores = random.integers(0, 7, 300), random.dirichlet([1] * 7, 300)
    scores = (scores + 0.1 * np.eye(7)[truth]) / 1.1
    ranks = (scores >= scores[np.arange(300), truth][:, None]).sum(1)
    assert measured("multiclass", ["accuracy", "roc_auc", "f1", "kappa", "map5"], truth, scores) == pytest.approx(
        {
            "accuracy": sk.accuracy_score(truth, scores.argmax(1)),
            "roc_auc": sk.roc_auc_score(truth, scores, multi_class="ovr"),
            "f1": sk.f1_score(truth, scores.argmax(1), average="macro"),
            "kappa": sk.cohen_kappa_score(truth, scores.argmax(1), weights="quadratic"),
            "map5": np.mean((ranks <= 5) / ranks),
        }
    )


def test_multi_label_and_regression_metrics_equal_scikit_learns():
    random = np.random.default_rng(0)
    truth = (random.random((100, 3)) < 0.3).astype(float)
    scores = (0.4 * truth + random.random((100, 3))) / 1.4
    found = measured("multilabel", ["roc_auc", "average_precision", "f1"], truth, scores)
    assert found["roc_auc"] == pytest.approx(sk.roc_auc_score(truth, scores))
    assert found["average_precision"] == pytest.approx(sk.average_precision_score(truth, scores))
    assert found["f1"] == pytest.approx(cross_fitted_f1(truth, scores))
    grades = random.integers(0, 5, 100).astype(float)
    values = grades + random.normal(size=100)
    found = measured("regression", ["rmse"], grades, values[:, None])
    assert found["rmse"] == pytest.approx(sk.mean_squared_error(grades, values) ** 0.5)


@pytest.mark.parametrize("grades", [[0, 1, 2, 3, 4], [0, 1], [1, 3]])
def test_a_regressions_kappa_knows_all_the_runs_grades_and_is_the_mean_over_its_columns(grades):
    random = np.random.default_rng(0)
    truth = random.choice(grades, (100, 2))
    values = truth + random.normal(size=truth.shape)
    target = Regression(["x", "y"], ranges=[[0, 4], [0, 4]])
    expected = [
        sk.cohen_kappa_score(real, said.round().clip(0, 4), labels=range(5), weights="quadratic")
        for real, said in zip(truth.T, values.T, strict=True)
    ]
    found = measure(TaskSection(kind="regression", metrics=["kappa"]), target, truth, values, None)
    assert found["kappa"] == pytest.approx(np.mean(expected))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("present", [[0, 1], [2], [0, 3]])
def test_multi_class_metrics_of_rows_that_lack_classes_equal_scikit_learns(present):
    random = np.random.default_rng(0)
    truth = random.choice(present, 80)
    scores = random.dirichlet([1] * 5, 80) * [1, 1, 1, 1, 0] + 0.2 * np.eye(5)[truth]
    said = scores.argmax(1)
    negatives = [each[0] for each in sk.multilabel_confusion_matrix(truth, said) if each[0].any()]
    expected = {
        "precision": sk.precision_score(truth, said, average="macro"),
        "recall": sk.recall_score(truth, said, average="macro", zero_division=np.nan),
        "f1": sk.f1_score(truth, said, average="macro"),
        "balanced_accuracy": sk.balanced_accuracy_score(truth, said),
        "specificity": np.mean([right / (right + wrong) for right, wrong in negatives]),
        "kappa": sk.cohen_kappa_score(truth, said, labels=range(5), weights="quadratic"),
    }
    assert measured("multiclass", list(expected), truth, scores) == pytest.approx(expected)


def test_a_site_with_one_class_still_has_its_recall_or_its_specificity():
    names, scores = ["recall", "specificity", "precision"], both([0.9, 0.8, 0.7, 0.1])
    ill, well = (measured("binary", names, np.full(4, label), scores) for label in (1.0, 0.0))
    assert [ill[name] for name in names] == pytest.approx([0.75, np.nan, 1], nan_ok=True)
    assert [well[name] for name in names] == pytest.approx([np.nan, 0.25, 0], nan_ok=True)
    assert np.isnan(measured("binary", ["f1"], np.zeros(4), both([0.1] * 4))["f1"])


@pytest.mark.parametrize(("pool", "precision", "recall"), [("mean", 0.6 / 0.9, 0.6), ("max", 0.8 / 1.3, 0.8)])
def test_probabilistic_f1_after_pooling_equals_a_worked_example(pool, precision, recall):
    truth, scores, pools = np.array([1.0, 0, 0, 0]), both([0.8, 0.1, 0.4, 0.5]), np.array([0, 1, 0, 1])
    found = measured("binary", ["pf1"], truth, scores, pools, pool=pool)
    assert found["pf1"] == pytest.approx(2 * precision * recall / (precision + recall))


def test_one_class_alone_leaves_roc_auc_undefined():
    assert np.isnan(measured("binary", ["roc_auc"], np.zeros(3), both([0.1, 0.2, 0.3]))["roc_auc"])


def test_retrieval_ranks_identities_by_their_nearest_image_and_tunes_where_new_goes():
    def at(*degrees):
        return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], 1)

    gallery, truth = Gallery(3 * at(0, 10, 30, 90), np.array([7, 7, 2, 4])), np.array([7, 7, NEW])
    matches = match([at(12, 28, 160)], [gallery])
    assert matches.identities[:, :3].tolist() == [[7, 2, 4], [2, 7, 4], [4, 2, 7]]
    tuned = matches.with_new(best_threshold(matches, truth))
    assert tuned.precisions(truth).tolist() == [1, 0.5, 1]
    assert tuned.texts(list("abcdefgh"), "new")[2] == "new e c h"
    other = Gallery(at(12, 100), np.array([2, 5]))  # A second model, whose fold lacks 7 and 4.
    assert match([at(12), at(12)], [gallery, other]).similarities[0, :2] == pytest.approx(
        [np.cos(np.radians(2)), (1 + np.cos(np.radians(18))) / 2]
    )


def test_the_metrics_of_decisions_and_of_values_equal_their_libraries():
    from scipy import special, stats
    from sklearn import metrics

    random = np.random.default_rng(0)
    truth = random.integers(4, size=200)
    scores, yes = special.softmax(random.normal(size=(200, 4)) + np.eye(4)[truth], 1), truth == 0
    said, chances, values = scores.argmax(1), scores[:, :1], truth + random.normal(size=200)
    classes = {
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, said),
        "precision": metrics.precision_score(truth, said, average="macro"),
        "mcc": metrics.matthews_corrcoef(truth, said),
        "top_k": metrics.top_k_accuracy_score(truth, scores, k=2),
    }
    binary = {
        "recall": metrics.recall_score(yes, chances >= 0.3),
        "specificity": np.mean(chances[~yes] < 0.5),
        "balanced_accuracy": metrics.balanced_accuracy_score(yes, chances >= 0.5),
        "partial_auc": metrics.roc_auc_score(yes, chances, max_fpr=0.2),
    }
    numbers = {"mae": np.abs(truth - values).mean(), "correlation": np.corrcoef(truth, values)[0, 1]}
    numbers["spearman"] = stats.spearmanr(truth, values).statistic
    for target, labels, given, expected in (
        (Multiclass(list("abcd"), indexed=True), truth, scores, classes),
        (Binary(["0", "1"]), yes, np.hstack([1 - chances, chances]), binary),
        (Regression(["x"]), truth, values[:, None], numbers),
    ):
        args = {"top_k": {"k": 2}, "recall": {"threshold": 0.3}}
        task = TaskSection(kind=target.kind, metrics=[{"name": name, "args": args.get(name)} for name in expected])
        found = measure(task, target, labels[:, None].astype(float), given, None)
        assert {name: found[name] for name in expected} == pytest.approx(expected)
