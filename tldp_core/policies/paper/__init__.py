"""The policies of Wang, Jiang, Zhao and Yu (2025): TLDP and its baselines. They ignore observation weights."""
