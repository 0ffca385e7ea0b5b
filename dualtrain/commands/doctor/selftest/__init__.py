"""`doctor --full`: short real runs that check results, memory and speed on this machine. Start at runs.py."""
