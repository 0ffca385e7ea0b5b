"""Segmentation: a class for each pixel, or several.

Start at task.py. decoder.py and loss.py are its head and its loss. windows.py predicts an image of any size in strips,
and validation.py compares those with the true mask. evaluator.py holds Dice and IoU.
"""

from dualtrain.tasks.segmentation.task import Segmentation

TASKS = [Segmentation]
