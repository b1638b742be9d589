"""Offline policy evaluation: log replay, simulation and reproduction of the paper's experiments."""
