"""Application of a config to the store, at startup and on reload."""
