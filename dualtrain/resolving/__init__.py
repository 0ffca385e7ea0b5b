"""The resolver: it fills in the keys that a recipe leaves out, from the data and the model and never the hardware.

Start at resolver.py. task_defaults.py chooses what is learned, split_defaults.py what is held out, and
training_defaults.py how to train.
"""
