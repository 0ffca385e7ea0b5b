"""What a step needs of a device's memory, and the plan that makes it fit."""
