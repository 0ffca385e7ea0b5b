"""From a recipe to a plan: how this hardware runs it. Nothing chosen here changes what is learned.

Start at planner.py. For each phase (phase_model.py) it chooses the micro-batch and the gradient accumulation
(layout.py), and asks dualtrain/memory for a checkpoint policy (phase_trace.py). plan.py holds the result, and
plan_cache.py keeps it for later runs. speedups.py lists what training/trial may then try on the device.
"""
