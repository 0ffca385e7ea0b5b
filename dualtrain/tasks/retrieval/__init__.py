"""Retrieval: naming an image by its nearest neighbours among the training samples, or calling it new.

Start at task.py. matching.py searches the gallery, and exporting.py does the same within an exported model.
"""

from dualtrain.tasks.retrieval.task import Retrieval

TASKS = [Retrieval]
