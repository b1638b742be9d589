"""Simulated markets, `tldp simulate`, and the paper's experiments behind `tldp reproduce`."""
