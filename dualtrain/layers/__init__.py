"""Layers and operators that stand in for torch's own, and ways to look into a module. It knows no recipe or backend.

norm.py is BatchNorm over groups of a fixed size, and sync_batchnorm.py the same across replicas. checkpointing.py
recomputes one function in the backward pass. blocks.py finds a model's blocks.
"""
