"""Putting activation checkpointing on a model, so that its gradients and buffers stay those of the plain model.

Start at `apply_policy` in policy.py, which replaces modules' `forward` through patching.py. The strategies are in
recompute.py, batch_chunking.py and channel_chunking.py. chunking_check.py tests that a block may be chunked.
snapshot.py and isolation.py keep such tests from changing the model.
"""
