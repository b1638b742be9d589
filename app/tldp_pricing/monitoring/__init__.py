"""One detector per alarm, and the holdout statistics: pure functions and their stored state, with no SQL."""
