"""Price selection from an estimated demand model: the objective, the optimizer and exploration."""
