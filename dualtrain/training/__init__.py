"""The loop, the step, the state, checkpoints and validation."""
