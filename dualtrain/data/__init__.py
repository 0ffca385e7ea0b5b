"""A data set as training sees it: samples, labels and splits.

Start at dataset.py. shards.py and slide_tiles.py read what `pack` wrote, containers/ other people's tars and TFRecords,
and tables/ CSV and Parquet. label_cells.py and class_names.py read label cells for the tasks. splits.py, groups.py and
leaks.py hold samples out, and lineage.py records what a run was trained on.
"""
