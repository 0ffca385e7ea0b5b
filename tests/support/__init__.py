"""Tiny data, a tiny network and launchers that the tests share."""
