"""Turning a user's table or folders into shards."""
