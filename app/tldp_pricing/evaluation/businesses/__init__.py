"""Simulated businesses with known demand, on which `tldp simulate` runs the whole service.

They are a test set. Their demand curves are outside the demand model's families. docs/businesses.md says which of them
influenced the model.
"""
