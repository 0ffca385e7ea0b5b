"""Activation checkpointing for any module: what a pass takes in memory, and how to make it fit a budget.

The work has three parts, in this order:

- trace/ runs a pass on fake tensors, and measures the bytes and the work of each block.
- solver/ chooses the cheapest `CheckpointPolicy` that fits.
- apply/ puts that policy on the real model.

own_model.py joins the three for `fit_memory`, and is the place to start. For a recipe, dualtrain/planning does.
"""
