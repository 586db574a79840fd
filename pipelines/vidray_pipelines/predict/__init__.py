"""Running a model over a split, for evaluation, comparison and validation."""
