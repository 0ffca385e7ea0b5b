"""From a model's scores to metrics with confidence intervals, on the host. It knows no kind of task.

Start at evaluator.py, whose subclasses in tasks/ compute each task's metrics. metric.py says what a metric is, and
bootstrap.py gives its interval. blending.py and comparing.py work on several runs. scoring.py runs a model on samples.
"""
