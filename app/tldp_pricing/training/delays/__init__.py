"""The correction that lets a demand model train on quotes whose sales may not have been reported yet.

docs/late-sales.md has the equations.
"""
