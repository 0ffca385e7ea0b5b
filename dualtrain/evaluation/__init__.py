"""From a model's scores to metrics with confidence intervals, on the host.

Start at evaluator.py. metrics.py lists the metrics, and definitions.py computes them. bootstrap.py and
bootstrap_metrics.py give their intervals. blending.py and comparing.py work on several runs, and error_analysis.py
finds the samples that were wrong.
"""
