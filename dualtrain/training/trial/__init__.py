"""Trying faster ways on the device before step 1."""
