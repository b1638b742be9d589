"""The `tldp` command."""
