"""Aggregation of quotes and their reported amounts into the totals that period reports read."""
