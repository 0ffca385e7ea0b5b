import numpy as np
import pytest
from scipy.special import expit, ndtr, softmax

import dualtrain
from dualtrain.evaluation.bootstrap import Draws
from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.comparing import Entry, compare
from dualtrain.evaluation.seeds import gaps
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks.classification.exclusive import Multiclass
from dualtrain.tasks.classification.yes_or_no import Binary, Multilabel
from dualtrain.tasks.regression.task import Regression

BINARY = Binary(["0", "1"])
TARGETS = {
    "binary": BINARY,
    "multiclass": Multiclass(list("abcdefg"), indexed=True),
    "multilabel": Multilabel(list("abc")),
    "regression": Regression(["x", "y"], spreads=[1, 1]),
}


def cases(truth, groups=None, pools=None, folds=None):
    count = len(truth)
    texts = [np.array([""] * count if each is None else list(map(str, each)), object) for each in (groups, pools)]
    rows = np.arange(count)
    return Cases(
        rows.astype(str), rows, truth.reshape(count, -1).astype(float), *texts, 0 * rows if folds is None else folds
    )


def evaluator(truth, metrics, groups=None):
    return BINARY.evaluator(TaskSection(kind="binary", metrics=metrics), cases(truth, groups))


def chances(logits):
    return BINARY.as_scores(expit(logits)[:, None])


def compared(judge, *tables):
    return compare(judge, [Entry(str(n), each, judge.held_out_thresholds(each)) for n, each in enumerate(tables)], {})


def patients(random, count, size=6):
    """A patient's images share their label and most of their error. Returns the truth, the groups and the logits."""
    groups, sick = np.arange(count).repeat(size), random.random(count) < 0.4
    noise = 0.8 * random.normal(size=count)[groups] + 0.6 * random.normal(size=len(groups))
    return sick[groups], groups, 1.2 * (sick[groups] - 0.5) + noise


@pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for kind, task in TARGETS.items() for name in task.metrics if name != "loss"]
)
@pytest.mark.parametrize(("blank", "classes"), [(0, 7), (0.2, 7), (0, 1)])
def test_a_draw_gives_the_metric_of_its_rows_repeated(name, kind, blank, classes):
    random, target = np.random.default_rng(0), TARGETS[kind]
    truth = (
        random.integers(
            min(classes, 7 if kind in ("multiclass", "regression") else 2), size=(90, *target.target_shapes["label"])
        )
        * 1.0
    )
    y_true = target.as_scores(truth)
    scores = y_true + random.normal(size=y_true.shape)
    if kind != "regression":  # Rounded, for ties.
        scores = (softmax(scores, 1) if kind == "multiclass" else expit(scores)).round(2)
    y_true = target.as_scores(np.where(random.random(truth.shape) < blank, np.nan, truth))
    draws = Draws(np.arange(90) // 3, random.poisson(1, (6, 30)).astype(np.float32))
    rows = [np.arange(90).repeat(weights.astype(int).repeat(3)) for weights in draws.weights]
    expected = [target.value_of(target.metrics[name], name, y_true[each], scores[each]) for each in rows]
    assert target.in_draws(target.metrics[name], name, y_true, scores, draws) == pytest.approx(
        expected, abs=1e-6, nan_ok=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("count", [30, 120])
def test_intervals_hold_the_truth_92_to_98_times_in_100_with_correlated_groups(count):
    random, turns = np.random.default_rng(1), 300
    margins = 0.6 + np.random.default_rng(2).normal(size=2_000_000)
    true = {"roc_auc": ndtr(1.2 / 2**0.5), "accuracy": ndtr(0.6), "loss": np.logaddexp(0, -margins).mean()}
    held, held_as_if_unrelated = dict.fromkeys(true, 0), 0
    for _ in range(turns):
        truth, groups, logits = patients(random, count)
        judge = evaluator(truth, list(true), groups)
        for name, interval in judge.intervals(judge.estimates(chances(logits), None)).items():
            held[name] += interval.low <= true[name] <= interval.high
        if count == 30:
            naive = evaluator(truth, ["accuracy"]).estimate("accuracy", chances(logits), None).interval()
            held_as_if_unrelated += naive.low <= true["accuracy"] <= naive.high
    assert all(0.92 <= each / turns <= 0.98 for each in held.values()), held
    assert held_as_if_unrelated / turns < 0.85


def test_many_groups_and_many_positives_get_the_width_of_a_plain_bootstrap():
    from sklearn.metrics import roc_auc_score

    random = np.random.default_rng(0)
    truth, groups, logits = patients(random, 1500, 2)
    picks = (np.add.outer(2 * random.integers(1500, size=1500), [0, 1]).ravel() for _ in range(300))
    spread = np.std([roc_auc_score(truth[rows], logits[rows]) for rows in picks])
    interval = evaluator(truth, ["roc_auc"], groups).estimate("roc_auc", chances(logits), None).interval()
    assert interval.value == pytest.approx(roc_auc_score(truth, logits))
    assert interval.high - interval.low == pytest.approx(3.92 * spread, rel=0.12)


def test_a_flawless_score_on_few_samples_is_not_certain():
    truth = np.arange(40) < 4
    judge = evaluator(truth, ["accuracy", "roc_auc"])
    intervals = judge.intervals(judge.estimates(chances(8 * truth - 4.0), None))
    assert intervals["accuracy"] == dualtrain.Interval(1, pytest.approx(0.025 ** (1 / 40)), 1)
    assert intervals["roc_auc"].low == pytest.approx(0.025 ** (1 / 4))


@pytest.mark.parametrize(("wrong", "clear"), [(5, False), (6, True)])
def test_a_difference_on_few_samples_is_not_clear(wrong, clear):
    truth = np.arange(60) % 2
    worse = np.where(np.arange(60) < wrong, 1 - truth, truth)
    result = compared(evaluator(truth, ["accuracy"]), chances(4 * truth - 2.0), chances(4 * worse - 2.0))[0]
    assert (result.runs[1].difference["accuracy"].high < 0) == clear


def test_pools_and_groups_that_overlap_are_resampled_and_held_out_together():
    chained = cases(np.zeros(6), groups="aabbcd", pools="uvvwxy", folds=np.array([0, 0, 1, 1, 1, 2]))
    assert chained.units.tolist() == [0, 0, 0, 0, 1, 2] and chained.cross_folds.tolist() == [0, 0, 0, 0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["roc_auc", "loss", "f1"])
def test_a_blend_of_useless_runs_is_no_gain(metric):
    random, gains = np.random.default_rng(0), 0
    for _ in range(20):
        truth, groups, _ = patients(random, 40)
        tables = [chances(patients(random, 40)[2]) for _ in range(5)]
        gains += compared(evaluator(truth, [metric], groups), *tables)[0].blend.gain
    assert gains == 0


def test_runs_that_err_apart_blend_to_a_gain_and_a_useless_one_gets_no_weight():
    random = np.random.default_rng(0)
    truth = random.random(1500) < 0.3
    tables = [chances(strength * (truth - 0.5) + random.normal(size=1500)) for strength in (1.2, 1.2, 0)]
    result, _ = compared(evaluator(truth, ["roc_auc"]), *tables)
    assert result.blend.gain and result.blend.weights["2"] < 0.15
    assert result.blend.metrics["roc_auc"].value == pytest.approx(ndtr(1.2), abs=0.02)
    worst, second = (result.runs[place].difference["roc_auc"] for place in (2, 1))
    assert result.runs[2].name == "2" and worst.high < -0.2 and second.low < 0 < second.high


def test_ranks_win_where_one_run_has_another_scale_and_do_not_depend_on_the_batch():
    random = np.random.default_rng(0)
    truth = random.random(1500) < 0.3
    tables = [chances(1.2 * truth + random.normal(size=1500) + shift) for shift in (0, -9)]
    result, blend = compared(evaluator(truth, ["roc_auc"]), *tables)
    assert result.blend.method == "ranks" and result.blend.gain
    assert blend([table[:1] for table in tables]) == pytest.approx(blend(tables)[:1])


def test_a_paired_difference_is_sharper_than_the_runs_own_intervals():
    truth, groups, logits = patients(np.random.default_rng(0), 60)
    result, _ = compared(evaluator(truth, ["roc_auc"], groups), chances(logits), chances(logits + 0.1 * truth))
    assert (
        result.runs[1].difference["roc_auc"].high < 0
        and result.runs[1].metrics["roc_auc"].high > result.metrics["roc_auc"].value
    )


@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel"])
def test_the_temperature_undoes_overconfidence(kind):
    random, target = np.random.default_rng(0), TARGETS[kind]
    logits = random.normal(size=(4000, target.outputs))
    if kind == "multiclass":
        truth, scores = (logits + random.gumbel(size=logits.shape)).argmax(1), softmax(3 * logits, 1)
    else:
        truth, scores = random.random(logits.shape) < expit(logits), target.as_scores(expit(3 * logits))
    result, blend = compared(target.evaluator(TaskSection(kind=kind, metrics=["loss"]), cases(truth)), scores)
    assert blend.temperature == result.temperature.value == pytest.approx(3, rel=0.1)
    assert result.temperature.difference.high < 0


def test_f1_is_not_flattered_by_its_threshold():
    random, honest, tuned = np.random.default_rng(0), [], []
    for _ in range(15):
        truth = np.arange(60) < 12
        judge, scores = evaluator(truth, ["f1"]), chances(truth + random.normal(size=60))
        honest.append(judge.estimate("f1", scores, judge.held_out_thresholds(scores)).value)
        tuned.append(BINARY.value_of(BINARY.metrics["f1"], "f1", judge.y_true, scores))
    assert np.mean(honest) < np.mean(tuned) - 0.05


def test_a_sweeps_margins_are_those_of_scipys_tukey_test():
    from scipy.stats import tukey_hsd

    settings = [[0.80, 0.83, 0.81], [0.79, 0.82], [0.70, 0.74, 0.71]]
    bounds, found = tukey_hsd(*settings).confidence_interval(), gaps(settings, 0)
    assert [gap.value + gap.margin for gap in found[1:]] == pytest.approx(bounds.high[1:, 0])
    assert [gap.is_clear for gap in found] == [False, False, True]
