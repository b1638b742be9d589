"""The adaptive partition of TLDP: its metric space, its balls, their source statistics and the zooming step."""
