"""Files at any address: clients, retries, the cache, and atomic writes."""
