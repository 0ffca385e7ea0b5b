"""How far the planner gets with any model, in a recipe and in a user's own loop."""
