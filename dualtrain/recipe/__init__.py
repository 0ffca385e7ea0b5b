"""The typed schema, YAML loading and overrides."""
