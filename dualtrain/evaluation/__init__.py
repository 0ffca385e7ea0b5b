"""From scores to metrics and decisions, on the host."""
