"""Trying the speed-ups on the device before step 1. Start at deciding.py."""
