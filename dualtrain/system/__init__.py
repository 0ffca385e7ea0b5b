"""Storage and the host machine.

Files at any address: addresses.py, clients.py, transfer.py, retries.py and cache.py. Safe writing: atomic.py, and
outputs.py, which knows the files that dualtrain wrote. RAM and cores: host_budget.py, host_watch.py and cgroups.py.
"""
