"""Inventory under the market lock: counts, sales, and the quotes that draw on it."""
