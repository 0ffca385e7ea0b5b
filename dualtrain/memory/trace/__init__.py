"""Measuring a forward and backward pass on fake tensors, which take no memory.

Start at tracer.py. It records the modules that a pass calls (call_graph.py), measures each distinct block once
(segments.py), and then runs whole passes with stubs in the blocks' place (stubs.py). meter.py counts each operator's
bytes and work, and fusion.py estimates them for compiled blocks.
"""
