"""Choosing which blocks to checkpoint, so that a pass fits its budget with the least extra work.

Start at `solve` in solve.py. options.py lists the strategies that each block can take, and search.py picks among
them by dynamic programming.
"""
