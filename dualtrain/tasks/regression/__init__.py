"""Regression: one number for each label column. Start at task.py."""

from dualtrain.tasks.regression.task import Regression

TASKS = [Regression]
