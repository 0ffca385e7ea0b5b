"""The public functions, with one file or folder for each. train.py is the place to start."""
