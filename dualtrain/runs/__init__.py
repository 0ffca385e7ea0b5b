"""The run folder: claiming it, what is written to it, and reading it."""
