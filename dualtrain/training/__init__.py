"""Training: the loop, the optimizer step, and all that a run keeps between steps.

Start at loop.py. job.py checks a recipe before any device is touched, and replica.py sets up the loop on each device.
step.py does gradient accumulation and the update, and traced_step.py does the same on XLA. schedule.py gives the
learning rate, ema.py the EMA of the weights, and state.py what a checkpoint holds. folds.py runs cross-validation.
"""
