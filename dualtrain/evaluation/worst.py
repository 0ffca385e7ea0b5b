"""Each sample's truth beside its scores, the worst first, since that is how wrong labels are found."""

import numpy as np
import pyarrow as pa

from dualtrain.evaluation.assessing import Assessor
from dualtrain.evaluation.comparing import Entry
from dualtrain.evaluation.retrieval import NEW, RANKS, Matches
from dualtrain.evaluation.scores import decide, describe


def worst_first(assessor: Assessor, entries: list[Entry], best: str, first_fold: int = 0) -> pa.Table:
    """Of several runs, the mean scores: a wrong label is one that all of them contradict."""
    task, target, cases = assessor.task, assessor.target, assessor.cases
    entry = next(each for each in entries if each.name == best)
    if task.kind == "retrieval":
        matches, losses = (
            Matches.of_table(entry.scores).with_new(entry.thresholds),
            assessor.losses(entry.scores, entry.thresholds),
        )
        truth = [task.new_label if each == NEW else target.names[int(each)] for each in cases.truth[:, 0]]
        said, names, scores = matches.texts(target.names, task.new_label), list(RANKS), matches.similarities
    else:
        scores, names = np.mean([each.scores for each in entries], 0), target.names
        truth, said, losses = (
            describe(target, cases.truth),
            decide(target, scores),
            assessor.losses(scores, entry.thresholds),
        )
    groups = np.where(cases.groups == "", [pool.replace("\t", "_") for pool in cases.pools], cases.groups)
    columns = {
        "id": cases.ids,
        "truth": truth,
        "prediction": said,
        "loss": losses,
        "fold": cases.folds + first_fold,
        "group": groups,
    }
    columns |= {f"score_{name}": column for name, column in zip(names, scores.T, strict=True)}
    return pa.table(columns).take(np.argsort(-losses, kind="stable"))
