"""Classification: one class of several, yes or no, several labels, or one class in each of several columns.

exclusive.py and yes_or_no.py hold the tasks, and base.py what they share. reading.py and checks.py turn cells into
classes, loss.py learns them, and metrics.py lists the metrics. evaluator.py adds the confusion matrix, curves, tuned
thresholds and temperature scaling.
"""

from dualtrain.tasks.classification.exclusive import Multiclass, Multitarget
from dualtrain.tasks.classification.yes_or_no import Binary, Multilabel

TASKS = [Multiclass, Binary, Multilabel, Multitarget]
