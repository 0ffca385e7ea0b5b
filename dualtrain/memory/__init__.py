"""What a run needs of device and host memory, and the plan that makes it fit."""
