"""Simulated markets with known demand, served by the real service on the test clock."""
