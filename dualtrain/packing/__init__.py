"""`dualtrain pack`: turning a user's table or folders into shards.

listing.py and folders.py find the samples, regions/ cuts regions and patches out of them, and writer.py writes the
shards. journal.py lets a packing that was killed go on.
"""
