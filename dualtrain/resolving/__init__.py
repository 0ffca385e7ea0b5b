"""The resolver: it fills in the keys that a recipe leaves out, from the data and the model and never the hardware.

Start at resolver.py. split_defaults.py chooses what is held out, and task_defaults.py all else.
"""
