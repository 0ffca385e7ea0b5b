"""The recipe: its typed schema in schema.py, and YAML loading with overrides in loading.py."""
