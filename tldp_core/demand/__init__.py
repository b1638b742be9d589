"""Demand estimation: from observations to the expected outcome at a price. docs/guided.md has the equations."""
