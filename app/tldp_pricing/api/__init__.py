"""The HTTP layer: routes that delegate to the service, middleware and the server process."""
