"""The loop, the step, its phases and state, monitoring, and the trial of faster ways."""
