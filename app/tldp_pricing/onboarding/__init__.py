"""Generates a config from a history file (`tldp init`), and analyses a config's sources (`tldp check`)."""
