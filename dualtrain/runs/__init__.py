"""The run folder: what is written to it, and reading it back.

Start at folder.py. checkpoints.py saves and restores a run, continuing.py checks that it may resume, and mirror.py
copies it to a bucket. initial_weights.py serves `model.init_from`, and predictions.py writes the scores.
"""
