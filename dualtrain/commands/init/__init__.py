"""`dualtrain.init`. Start at recipe_file.py. For `--hours`, budget.py chooses and speeds.py says how long it takes."""
