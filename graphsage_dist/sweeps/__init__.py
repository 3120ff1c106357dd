"""Many trainings of one snapshot: a grid, or a search that Optuna leads."""
