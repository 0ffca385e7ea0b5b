"""`dualtrain doctor`: what is wrong with a machine. Start at checkup.py.

Nothing outside selftest/ imports torch, since that may be what is broken.
"""
