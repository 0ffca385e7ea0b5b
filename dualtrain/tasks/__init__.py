"""Kinds of task. Each says what its labels are, what the model gives, and how that is learned, scored and written.

Start at base.py, whose `Task` users derive from too. Most of it follows from the targets that a task declares:
targets.py has their kinds, declared.py and rows.py read and lay them out, and row_evaluator.py scores them. vector.py
instead fills it in for a model that gives one vector of logits. Each folder holds tasks, and kinds.py finds one by
its `task.kind`.

labels.py reads a data set through its task, and encoding.py is what a run stores of that. objective.py adds up the
losses of a run's tasks. No code outside this package and recipe/ asks which kind a task is.
"""
